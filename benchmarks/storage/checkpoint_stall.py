"""How long a checkpoint holds training up, in the background and blocking.

    python benchmarks/checkpoint_stall.py [OVERRIDES]

The default is a Llama of 100M parameters with AdamW on 2 ranks. It writes to run.dir if one is given,
else to a temporary folder: measure on the disk that real runs use.

`stall` is the time in which no step can start. `lost` adds how much longer the steps take while the save
goes on, which matters where the writer has no core of its own.
"""

import itertools
import os
import statistics
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

from hyperlaunch.config.compose import compose
from hyperlaunch.launch.start import launch

NUM_ROUNDS = 5
DEFAULTS = (
    *("model.dim=768", "model.num_layers=12", "model.num_heads=12", "model.num_kv_heads=4"),
    *("model.vocab_size=16384", "train.seq_len=64", "train.global_batch_size=2"),
    *("launch.nproc_per_node=2", "inductor.mode=none"),
)


def measure(run, world, supervisor):
    from hyperlaunch.run_folder.checkpoint.trained import collect
    from hyperlaunch.train.assemble import Assembly

    from hyperlaunch.distributed.device import synchronize
    from hyperlaunch.engine.batches import training_batches
    from hyperlaunch.optim.optimizer import Optimizer
    from hyperlaunch.run_folder.checkpoint.manifest import Progress
    from hyperlaunch.run_folder.checkpoint.saver import Saver
    from hyperlaunch.run_folder.checkpoint.store import CheckpointStore

    assembly = Assembly(run, world, supervisor, print)
    step = assembly.build(None)
    optimizer = Optimizer(step, run.optimizer, run.train.max_grad_norm)
    batches = training_batches(
        assembly.data.train, step.inputs, step.rows, run.train.global_batch_size, range(1, 10**9), 0
    )
    committed, numbers = threading.Event(), itertools.count(1)
    saver = Saver(CheckpointStore(Path(run.run.dir)), 1, world, after_commit=lambda folder: committed.set())

    def timed(work):
        started = time.perf_counter()
        work()
        synchronize(world.device)
        supervisor.beat()
        return max(world.gather(time.perf_counter() - started))

    def one_step():
        number, batch = next(batches)
        optimizer.update(step(batch, index=number), run.optimizer.lr)

    def save(background):
        boxes, num_updates, _ = collect(step, optimizer)
        saver.save(boxes, Progress(next(numbers), 0, "", num_updates), background)

    def cost(background):
        step_s = statistics.median(timed(one_step) for _ in range(3))
        committed.clear()
        lost = stall = timed(lambda: save(background))
        while not world.gather(committed.is_set())[0]:
            saver.check()
            lost += timed(one_step) - step_s
        saver.wait()
        return stall, lost

    cost(False)  # The first save of a launch also imports the writer.
    first, _ = cost(True)  # And the first in the background allocates its copies.
    rounds = [(cost(False), cost(True)) for _ in range(NUM_ROUNDS)]
    if world.rank:
        return
    size = sum(file.stat().st_size for file in Path(run.run.dir).rglob("*.distcp"))
    blocking = [pair[0][0] for pair in rounds]
    lines = [
        f"{step.num_parameters:,} parameters, {size / 2**30:.2f} GiB, {world.size} x {assembly.device_name}"
    ]
    for name, seconds in (
        ("blocking: stall", blocking),
        ("background: stall", [pair[1][0] for pair in rounds]),
        ("background: first stall", [first]),
        ("background: lost", [pair[1][1] for pair in rounds]),
    ):
        median = statistics.median(seconds)
        lines.append(
            f"{name:<24}{median:7.3f} s ({min(seconds):.3f} to {max(seconds):.3f})  "
            f"{median / statistics.median(blocking):.2f} of blocking"
        )
    print("\n".join(lines), file=supervisor.console)


def main(overrides):
    run = compose([*DEFAULTS, *overrides])
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
    )
    with tempfile.TemporaryDirectory(dir=None if run.dir_is_generated else run.run.dir) as folder:
        return launch(replace(run, run=replace(run.run, dir=folder)), "checkpoint_stall:measure")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
