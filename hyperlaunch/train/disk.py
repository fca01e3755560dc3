"""One message for whatever a run cannot write into its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hyperlaunch.errors import HyperlaunchError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HyperlaunchError(
            f"Cannot write {path}: {error.strerror or error}. The checkpoints are whole. "
            "Free some space or fix the disk, and start the same command again."
        ) from None
