"""Which checkpoint a launch resumes from: the newest, or that of `checkpoint.resume_from`. No torch."""

from pathlib import Path

from hyperlaunch.checkpoint.changes import is_same_attempt
from hyperlaunch.checkpoint.manifest import Damaged, Manifest
from hyperlaunch.checkpoint.store import CheckpointStore, nearest_steps
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import CONFIG_FILE
from hyperlaunch.errors import InputError


def step_to_go_back_to(run: Run, store: CheckpointStore, data_fingerprint: str | None = None) -> int | None:
    """The step of `checkpoint.resume_from`, or None for the newest checkpoint.

    A restart or a requeue repeats the command, and must not go back a second time. It finds a newer
    checkpoint that was written with the same key and settings.
    """
    wanted = run.checkpoint.resume_from
    if wanted is None:
        return None
    if (newest := newest_checkpoint(store)) is not None:
        folder, progress = newest[0], newest[1].progress
        is_same_data = data_fingerprint in (None, progress.data_fingerprint)
        is_within_run = run.train.steps is None or progress.step <= run.train.steps
        if wanted < progress.step and is_within_run and is_same_data and is_same_attempt(run, folder):
            return None
    steps = sorted(store.steps())
    if not steps:
        raise InputError(
            f"checkpoint.resume_from={wanted}, and {store.run_dir} holds no checkpoint. Name the run's "
            "folder in run.dir, or remove the key to start a new run."
        )
    if wanted not in steps:
        raise InputError(
            f"checkpoint.resume_from={wanted}, and {store.folder} holds no checkpoint of that step. Use one "
            f"that it holds ({nearest_steps(steps, wanted)}), or remove the key to resume from the newest."
        )
    return wanted


def newest_checkpoint(store: CheckpointStore, only: int | None = None) -> tuple[Path, Manifest] | None:
    """The newest one, or that of the step `only`, whose small files are whole. The ranks deal with damage."""
    store.check_readable()
    for step, folder in store.steps().items():
        if only not in (None, step):
            continue
        try:
            manifest = Manifest.read(folder)
            manifest.check_files(folder, [CONFIG_FILE])
        except Damaged:
            continue
        if manifest.progress.step == step:
            return folder, manifest
    return None
