"""What a launch reads from the run folder and writes there, apart from checkpoints.

Only rank 0 touches the files. The others hear from it, so that all ranks decide alike.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hyperlaunch.checkpoint.disk import EVAL_FILE, METRICS_FILE, read_rows, writing
from hyperlaunch.checkpoint.evaluations import EvalHistory, EvalResult, read_results
from hyperlaunch.checkpoint.health import Health
from hyperlaunch.checkpoint.provenance import Provenance
from hyperlaunch.checkpoint.store import CheckpointStore
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import CONFIG_FILE, save_run
from hyperlaunch.runtime.world import World


def read_health(folder: Path, until: int, world: World) -> Health:
    """What the steps of earlier launches say about the checkpoints."""
    health = Health()
    if world.rank == 0:
        health = Health(step for step in CheckpointStore(folder).steps() if step <= until)
        for row in read_rows(folder / METRICS_FILE):
            with suppress(KeyError, TypeError, ValueError):  # A row that someone else has put there.
                if row["step"] <= until:
                    is_skipped = row["grad_norm"] is None  # Its loss still tells of the weights.
                    health.record(int(row["step"]), row["loss"], math.inf if is_skipped else row["grad_norm"])
    return Health.from_plain(world.gather(health.to_plain())[0])


def read_eval_history(folder: Path, until: int, data_id: int | None, world: World) -> EvalHistory:
    results = read_results(folder, until) if world.rank == 0 else []
    return EvalHistory([EvalResult(*result) for result in world.gather(results)[0]], data_id)


def abandon_after(step: int, folder: Path, say: Callable[[str], None]) -> None:
    store = CheckpointStore(folder)
    with writing(store.folder):
        files = [folder / name for name in (METRICS_FILE, EVAL_FILE) if (folder / name).exists()]
        kept = store.abandon_after(step, files)
    say(f"The checkpoints and metrics after step {step} are kept in {kept}.")


def record_launch(run: Run, provenance: Provenance, folder: Path) -> None:
    # A later launch from this file must not go back again, nor accept further changes.
    stored = replace(run, checkpoint=replace(run.checkpoint, resume_from=None, allow_changes=False))
    with writing(folder / CONFIG_FILE):
        save_run(stored, folder / CONFIG_FILE)
    with writing(folder):
        provenance.keep_in(folder)
