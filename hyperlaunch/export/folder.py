"""Write an export's folder whole or not at all."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.hub.model_files import CONFIG
from hyperlaunch.models.pretrained.adapter_config import ADAPTER_CONFIG


def refuse_occupied(out: Path) -> None:
    try:
        is_occupied = out.exists() and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise _unwritable(out, error) from None
    if is_occupied:
        raise InputError(f"{out} exists and is not an empty folder. Remove it, or name another.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A folder to write into. Its files move to `out` when all are whole, and the config moves last."""
    staging, is_new = out / ".partial", not out.exists()
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise _unwritable(out, error) from None
    try:
        yield staging
        for file in sorted(staging.iterdir(), key=lambda file: file.name in (CONFIG, ADAPTER_CONFIG)):
            file.rename(out / file.name)
    except (OSError, SafetensorError) as error:
        raise HyperlaunchError(
            f"The export to {out} failed: {error}. Check the space on that disk."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                out.rmdir()


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _unwritable(out: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {out}: {error.strerror}. Name another folder.")
