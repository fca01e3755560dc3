"""The command that starts a run somewhere else, and again after each interruption."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hyperlaunch.config.overrides import split_override
from hyperlaunch.config.settings import escaped


def run_name(run_dir: str) -> str:
    """A name for the run that is safe in a shell, in Slurm and in Docker."""
    return re.sub(r"[^a-z0-9]+", "-", Path(run_dir).name.lower()).strip("-") or "run"


def train_arguments(run_dir: str, overrides: Sequence[str], settled: Mapping[str, object]) -> list[str]:
    """The user's overrides, with `settled` in place of their own. They hold in the present working folder.

    The run folder is always named in full, so that every node and every restart finds the same one, also
    where `run.dir` refers to the time.
    """
    settled = {"run.dir": escaped(run_dir), **settled}
    kept = [override for override in overrides if split_override(override)[0] not in settled]
    return ["train", *kept, *(f"{name}={value}" for name, value in settled.items())]
