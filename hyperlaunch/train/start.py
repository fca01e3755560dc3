"""Where a launch begins: at the run's own checkpoint, at another run's weights, or at the model's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from hyperlaunch.checkpoint.changes import check_changes, check_steps, data_corrections, model_changes
from hyperlaunch.checkpoint.find import open_newest, open_step, open_together
from hyperlaunch.checkpoint.manifest import Progress
from hyperlaunch.checkpoint.pretrained import check_pretrained, pretrained_checksums
from hyperlaunch.checkpoint.provenance import code_changes
from hyperlaunch.checkpoint.read import Reader
from hyperlaunch.checkpoint.resume_point import step_to_go_back_to
from hyperlaunch.checkpoint.store import CheckpointStore
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.load import Data
from hyperlaunch.errors import InputError
from hyperlaunch.runtime.world import World
from hyperlaunch.train.inherited_tokens import check_tokens_of_adapter, check_tokens_of_checkpoint


@dataclass(frozen=True)
class Start:
    progress: Progress
    weights: Reader | None = None
    resumes: bool = False
    goes_back: bool = False
    """The run has later checkpoints, which are to be set aside."""


def find_start(
    run: Run, folder: Path, data: Data, pretrained_dir: Path | None, world: World, say: Callable[[str], None]
) -> Start:
    store = CheckpointStore(folder)
    chosen = step_to_go_back_to(run, store, data.fingerprint)
    saved = open_newest(store, world, say) if chosen is None else open_step(store, chosen, world)
    pretrained = pretrained_checksums(run, pretrained_dir, world)
    if saved is not None:
        progress = replace(saved.progress, data_fingerprint=data.fingerprint, pretrained_sha256=pretrained)
        corrections = data_corrections(data, saved.folder, saved.progress.data_fingerprint)
        changes = check_changes(run, saved.folder, new_data=data if corrections is None else None)
        changes += check_pretrained(run, saved, pretrained)
        check_steps(run, saved.step)
        if run.checkpoint.resume_from not in (None, saved.step):
            say(
                f"The run has gone back to checkpoint.resume_from={run.checkpoint.resume_from} with these "
                "settings before, so it goes on from its newest checkpoint."
            )
        for line in (
            f"Resuming after step {saved.step}, from {saved.folder}.",
            *changes,
            *code_changes(run, saved.folder),
        ):
            say(line)
        for line in corrections or ():
            say(line)
        if corrections is None:
            say("The new data is read from its first sample.")
            progress = replace(progress, num_samples=0)
        goes_back = world.gather(chosen is not None and max(store.steps()) > chosen)[0]
        return Start(progress, saved, resumes=True, goes_back=goes_back)
    if (folder / "metrics.jsonl").exists():
        say(f"The run in {folder} ended before its first checkpoint, and starts again from step 1.")
    fresh = Progress(
        step=0, num_samples=0, data_fingerprint=data.fingerprint, num_updates={}, pretrained_sha256=pretrained
    )
    if run.checkpoint.init_from is None:
        for note in check_tokens_of_adapter(run, pretrained_dir) if run.lora.init_from else ():
            say(note)
        return Start(fresh)
    if run.lora.init_from is not None:
        raise InputError(
            "checkpoint.init_from and lora.init_from both say where to start. Remove one. To put an adapter "
            "on a run's weights, export that run and name the folder in model.pretrained."
        )
    weights = open_together(Path(run.checkpoint.init_from), world)
    check_tokens_of_checkpoint(run, weights.folder)
    say(f"Starting from the weights of {weights.folder}.")
    for change in model_changes(run, weights.folder):
        say(f"Changed since that run: {change}.")
    for line in code_changes(run, weights.folder, loaded_only=True):
        say(line)
    return Start(fresh, weights)
