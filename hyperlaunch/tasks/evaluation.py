"""The objective's terms on held-out data."""

import math
from contextlib import nullcontext
from typing import Any

from hyperlaunch.config.schema.training import EvalConfig
from hyperlaunch.data.samples import Samples, num_evaluated
from hyperlaunch.engine.batches import evaluation_batches
from hyperlaunch.engine.engine import Engine
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.stop_poll import StopPoll
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.run_folder.step_log import Row


def evaluate(engine: Engine, samples: Samples, config: EvalConfig, supervisor: Supervisor) -> Row:
    """Each term over all samples, each once. Raises `Stopped` on all ranks if a signal comes first."""
    world, count = engine.world, num_evaluated(samples, config)
    stop_poll = StopPoll(world, supervisor)
    stop_poll.poll()
    totals: Any = None
    with supervisor.busy("compiling"):
        batches = evaluation_batches(samples, engine, count)
    for batch in batches:
        if stop_poll.signal is not None:
            raise Stopped(stop_poll.signal)
        with supervisor.busy("compiling") if totals is None else nullcontext():
            totals = engine.measure(batch) if totals is None else totals + engine.measure(batch)
        stop_poll.beat()
    figures = {**totals.means(), "loss": totals.loss(), "tokens": totals.num_tokens} if count else {}
    found = world.gather({name: x.item() for name, x in figures.items()})[0]  # The ranks must agree exactly.
    if not (num_tokens := found.pop("tokens", 0)):
        raise InputError(
            "The held-out data has no counted token. Name other files in data.eval_path, or raise "
            "data.eval_fraction or eval.max_samples."
        )
    row = {"eval_loss": found["loss"]}
    if (entropy := found.get("cross_entropy", None if totals.terms else found["loss"])) is not None:
        row["eval_perplexity"] = math.inf if entropy > 700 else math.exp(entropy)
    if "tokens" in engine.inputs and "labels" in engine.inputs and samples.labels_are_tokens:
        row["eval_tokens"] = int(num_tokens)
    return row | {f"eval_{name}": figure for name, figure in found.items()}
