"""What a run needs of its disk, and one message for whatever it cannot write there."""

import json
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.machine.urls import Place
from hyperlaunch.run_folder.checkpoint.manifest import unreadable

METRICS_FILE = "metrics.jsonl"
EVAL_FILE = "eval.jsonl"
ANSWERS_FILE = "answers.jsonl"  # to eval.prompts


def read_rows(file: Place) -> Iterator[dict[str, Any]]:
    """The whole rows of one of those files. A run that was killed may have left half a line."""
    try:
        with file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    if line.endswith(b"\n") and isinstance(row := json.loads(line), dict):
                        yield row
    except FileNotFoundError:
        return
    except OSError as error:
        raise unreadable(file, error) from None


@contextmanager
def writing(path: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HyperlaunchError(
            f"Cannot write {path}: {error.strerror or error}. The checkpoints are whole. "
            "Free some space or fix the disk, and start the same command again."
        ) from None


def try_writing(folder: Path, appends: bool = False) -> str:
    """Do in `folder` what a run will do there. Returns a sentence on what failed, or nothing.

    Permission bits would not tell: they say nothing of read-only mounts, quotas or mounted buckets.
    """
    trial = folder / f".trial-{secrets.token_hex(8)}"
    file, action = trial / "written", "make a folder"
    try:
        trial.mkdir(parents=True)
        action = "write a file"
        _write(file, "wb")
        if appends:
            action = "append to a file"
            _write(file, "ab")
        action = "rename a file"
        file = file.rename(trial / "renamed")
        action = "remove a file"
        file.unlink()
    except OSError as error:
        return f"Cannot {action} in {folder} on {socket.gethostname()}: {error.strerror}."
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    return ""


def _write(file: Path, mode: str) -> None:
    with file.open(mode) as stream:
        stream.write(b"trial")
        stream.flush()
        os.fsync(stream.fileno())
