"""A run holds on to its own folder, which may be renamed while another run starts under the old name."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hyperlaunch.errors import HyperlaunchError, InputError

_LAUNCHERS_PATH = "HYPERLAUNCH_HELD_FOLDER"


@dataclass(frozen=True)
class HeldFolder:
    path: Path
    """What to read and write through. It leads to an open descriptor, by way of /proc, and so to no name."""
    first_name: Path

    def find(self) -> Path | None:
        """The folder's present name. None: it was removed, or renamed by another machine."""
        for name in (self.first_name, Path(os.path.realpath(self.path))):
            if _is_same(name, self.path):
                return name
        return None

    def with_names(self, text: str) -> str:
        """`text` for the user, who knows the folder by its name."""
        pattern = re.escape(str(self.path)) + r"(?!\d)"
        return re.sub(pattern, lambda _: str(self.find() or self.first_name), text)

    def lost(self) -> HyperlaunchError:
        return HyperlaunchError(
            f"The run's folder {self.first_name} was removed, or moved out of this machine's sight. If it "
            "was moved, start again with its new name as run.dir."
        )


@contextmanager
def hold_folder(name: Path) -> Iterator[HeldFolder]:
    """Make the folder if need be. In a rank, this is the one that its launcher holds, whatever its name."""
    source = Path(os.environ.pop(_LAUNCHERS_PATH, name))
    try:
        if not source.exists():
            source = name
            name.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(source, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise unwritable(name, error) from None
    path = Path(os.path.realpath("/proc/self"), "fd", str(descriptor))
    folder = HeldFolder(path if _is_same(path, source) else name, name)
    try:
        yield folder
    except HyperlaunchError as error:
        with suppress(OSError):
            if folder.find() is None and os.fstat(descriptor).st_nlink == 0:
                raise folder.lost() from None
        error.args = (folder.with_names(str(error)),)
        raise
    finally:
        os.close(descriptor)


@contextmanager
def shared_with_ranks(folder: HeldFolder) -> Iterator[None]:
    """The ranks that are started inside hold the same folder."""
    os.environ[_LAUNCHERS_PATH] = str(folder.path)
    try:
        yield
    finally:
        os.environ.pop(_LAUNCHERS_PATH, None)


def unwritable(name: Path, error: OSError) -> InputError:
    return InputError(f"run.dir={name} cannot be written: {error.strerror}. Choose another folder.")


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
