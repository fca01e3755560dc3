"""The checkpoint that `--step best` or `--step N` names. No torch."""

import re

from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place
from hyperlaunch.run_folder.checkpoint.bucket_store import store_at
from hyperlaunch.run_folder.checkpoint.locate import locate
from hyperlaunch.run_folder.checkpoint.store import nearest_steps
from hyperlaunch.run_folder.evaluations import EvalHistory, read_results


def choose_checkpoint(run_dir: Place, step: str | None) -> Place:
    """The folder of the checkpoint of `step`: a number, `best` by evaluation loss, or None for the newest."""
    newest = locate(run_dir)
    if step is None:
        return newest
    if step != "best" and not re.fullmatch(r"[0-9]{1,18}", step):
        raise InputError(f"--step {shown(step)} is not a step. Use best, or a number such as 500.")
    if newest == run_dir:
        raise InputError(f"{run_dir} is one checkpoint. Name its run folder, or leave out --step.")
    store = store_at(run_dir)
    checkpoints = store.steps()
    number = _best_step(run_dir, list(checkpoints)) if step == "best" else int(step)
    if number not in checkpoints:
        raise InputError(
            f"--step {step}: {store.folder} holds no checkpoint of that step. Use one that it holds "
            f"({nearest_steps(checkpoints, number)})."
        )
    return checkpoints[number]


def _best_step(run_dir: Place, checkpoints: list[int]) -> int:
    # Evaluations after the newest checkpoint are of steps that a resume would take again.
    results = read_results(run_dir, until=max(checkpoints))
    history = EvalHistory(results, results[-1].data_id if results else None)
    best = history.best()
    if best is None:
        raise InputError(
            f"--step best: the run in {run_dir} has no evaluation loss. Name a step, or train with "
            "checkpoint.keep_best=true and data.eval_fraction or data.eval_path."
        )
    if best.step in checkpoints:
        return best.step
    way_out = f"Use a step that has one ({nearest_steps(checkpoints, best.step)})"
    if kept := history.best(among=checkpoints):
        way_out = f"The best one that is left is --step {kept.step} ({kept.loss:.6f})"
    raise InputError(
        f"--step best: step {best.step} has the lowest evaluation loss ({best.loss:.6f}), and no checkpoint. "
        f"{way_out}. The best is kept only while a run has checkpoint.keep_best=true."
    )
