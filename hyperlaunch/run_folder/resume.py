"""Where a launch begins. No torch.

The launcher asks first, so that it can refuse at once. The ranks ask the same function in each round, since a
restart finds later checkpoints, and only they have the time to check every file for damage.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hyperlaunch.config import migrations
from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import CONFIG_FILE
from hyperlaunch.data.load import Data
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.errors import InputError
from hyperlaunch.run_folder.changes import check_changes, check_steps, is_same_attempt, names_same_data
from hyperlaunch.run_folder.checkpoint.manifest import Checkpoint, Damaged, Manifest, Progress
from hyperlaunch.run_folder.checkpoint.store import Store, nearest_steps


@dataclass(frozen=True)
class Start:
    progress: Progress
    length: RunLength
    resumed: Checkpoint | None = None
    goes_back: bool = False
    """The run has later checkpoints, which are to be set aside."""
    notes: Sequence[str] = ()


def decide_start(
    job: Job, store: Store, data: Data, open_checkpoint: Callable[[int | None], Checkpoint | None]
) -> Start:
    """`open_checkpoint` gives that of a step, or for None the newest whole one. Changes are refused here."""
    run, chosen = job.recipe, step_to_go_back_to(job, store, data)
    saved = open_checkpoint(chosen)
    if saved is None:
        progress = Progress(0, 0, data.fingerprint, {}, data_version=data.version)
        return Start(progress, RunLength(run.train, len(data.train)))

    notes = [f"Resuming after step {saved.step}, from {saved.folder}."]
    if run.checkpoint.resume_from not in (None, saved.step):
        notes.insert(
            0,
            f"The run has gone back to checkpoint.resume_from={run.checkpoint.resume_from} with these "
            "settings before, so it goes on from its newest checkpoint.",
        )
    progress = replace(saved.progress, data_fingerprint=data.fingerprint, data_version=data.version)
    if data.is_same_as(saved.progress.data_fingerprint, saved.progress.data_version):
        notes += check_changes(run, saved.folder)
        if data.has_moved_from(saved.progress.data_version):
            notes.append("The token files have moved, and only their lengths and first tokens were compared.")
    elif migrations.is_rendered_anew(saved.format, data.has_records) and names_same_data(run, saved.folder):
        notes += [*check_changes(run, saved.folder), migrations.RENDERED_ANEW]
    else:
        notes += check_changes(run, saved.folder, migrations.misread(saved.format, data.corrections))
        notes.append("The new data is read from its first sample.")
        progress = replace(progress, num_samples=0)
    check_steps(run, saved.step)
    length = RunLength(run.train, len(data.train), progress.step, progress.num_samples)
    length.check_not_past_the_end()
    return Start(progress, length, saved, chosen is not None and max(store.steps()) > chosen, notes)


def step_to_go_back_to(job: Job, store: Store, data: Data | None = None) -> int | None:
    """The step of `checkpoint.resume_from`, or None for the newest checkpoint.

    A restart or a requeue repeats the command, and must not go back a second time. It finds a newer
    checkpoint that was written with the same key and settings.
    """
    wanted = job.recipe.checkpoint.resume_from
    if wanted is None:
        return None
    if (newest := newest_checkpoint(store)) is not None:
        folder, progress = newest.folder, newest.progress
        is_same_data = data is None or data.is_same_as(progress.data_fingerprint, progress.data_version)
        is_within_run = job.recipe.train.steps is None or progress.step <= job.recipe.train.steps
        if wanted < progress.step and is_within_run and is_same_data and is_same_attempt(job.recipe, folder):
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


def newest_checkpoint(store: Store, only: int | None = None) -> Checkpoint | None:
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
            return Checkpoint(folder, manifest)
    return None
