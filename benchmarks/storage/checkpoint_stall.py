"""How long a checkpoint holds training up, in the background and blocking.

    python -m benchmarks checkpoint_stall [OVERRIDES]

The default is a Llama of 100M parameters with AdamW on 2 ranks. It writes to run.dir if one is given,
else to a temporary folder: measure on the disk that real runs use.

`stall` is the time in which no step can start. `lost` adds how much longer the steps take while the save
goes on, which matters where the writer has no core of its own.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import threading
import time
from dataclasses import replace

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.launch.start import launch

NUM_ROUNDS = 5
DEFAULTS = (
    *("model.dim=768", "model.num_layers=12", "model.num_heads=12", "model.num_kv_heads=4"),
    *("model.vocab_size=16384", "train.seq_len=64", "train.global_batch_size=2"),
    *("launch.nproc_per_node=2", "inductor.mode=none"),
)


def measure(job, world, supervisor):
    from hyperlaunch.data.run_length import RunLength
    from hyperlaunch.distributed.device import device_name, synchronize
    from hyperlaunch.engine.batches import training_batches
    from hyperlaunch.optim.optimizer import Optimizer
    from hyperlaunch.run_folder.checkpoint.manifest import Progress
    from hyperlaunch.run_folder.checkpoint.saver import Saver
    from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
    from hyperlaunch.tasks.build import build_task
    from hyperlaunch.train.setup import load_model_and_data, start_engine

    run = job.recipe
    with supervisor.busy("compiling"):
        task = build_task(job.task)
        model, data = load_model_and_data(job, task, world)
        engine = start_engine(job, task, model, data, world)
    optimizer = Optimizer(engine, job.optimizer)
    endless = RunLength(replace(run.train, steps=10**9, epochs=None), len(data.train))
    batches = training_batches(data.train, engine.inputs, engine.trimmer(), endless)
    committed, numbers = threading.Event(), itertools.count(1)
    saver = Saver(CheckpointStore(job.folder), 1, world, after_commit=lambda folder: committed.set())

    def timed(work):
        started = time.perf_counter()
        work()
        synchronize(world.device)
        supervisor.beat()
        return max(world.gather(time.perf_counter() - started))

    def one_step():
        number, batch = next(batches)
        optimizer.update(engine.step(batch, number), run.optimizer.lr)

    def save(background):
        snapshot = saver.snapshot(Progress(next(numbers), 0, "", {}))
        engine.save_state(snapshot)
        optimizer.save_state(snapshot)
        saver.save(snapshot, background)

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
    size = sum(file.stat().st_size for file in job.folder.rglob("*.distcp"))
    blocking = [pair[0][0] for pair in rounds]
    devices = f"{world.size} x {device_name(world.device)}"
    lines = [f"{engine.num_parameters:,} parameters, {size / 2**30:.2f} GiB, {devices}"]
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    run = compose([*DEFAULTS, *parser.parse_args().overrides])
    with tempfile.TemporaryDirectory(dir=None if run.dir_is_generated else run.run.dir) as folder:
        return launch(Job(run).in_folder(folder), "benchmarks.storage.checkpoint_stall:measure")


if __name__ == "__main__":
    sys.exit(main())
