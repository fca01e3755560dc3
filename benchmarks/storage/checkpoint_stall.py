"""How long a checkpoint holds training up, in the background and blocking, and for a bucket beside a disk.

    python -m benchmarks checkpoint_stall [--bucket] [--url URL] [OVERRIDES]

The default is a Llama of 100M parameters with AdamW on 2 ranks. It writes to run.dir if one is given,
else to a temporary folder: measure on the disk that real runs use. With --bucket, saves to a disk and to a
bucket take turns, with a Llama of 25M. Without --url, the bucket is moto on loopback.

`stall` is the time in which no step can start. `lost` adds how much longer the steps take while the save
goes on, which matters where the writer has no core of its own. `blocking` is checkpoint.async=false.
"""

import argparse
import itertools
import os
import secrets
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.launch.start import launch
from hyperlaunch.machine.urls import Url

NUM_ROUNDS = 5
DEFAULTS = (
    *("model.dim=768", "model.num_layers=12", "model.num_heads=12", "model.num_kv_heads=4"),
    *("model.vocab_size=16384", "train.seq_len=64", "train.global_batch_size=2"),
    *("launch.nproc_per_node=2", "inductor.mode=none"),
)
SMALLER = ("model.num_layers=2", "model.vocab_size=8192")
BUCKET = "CHECKPOINT_STALL_BUCKET"


def measure(job, world, supervisor):
    from hyperlaunch.data.run_length import RunLength
    from hyperlaunch.distributed.device import device_name, synchronize
    from hyperlaunch.engine.batches import training_batches
    from hyperlaunch.optim.optimizer import Optimizer
    from hyperlaunch.run_folder.checkpoint.bucket_store import store_at
    from hyperlaunch.run_folder.checkpoint.manifest import Progress
    from hyperlaunch.run_folder.checkpoint.saver import Saver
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
    places = {"disk": job.folder} | ({"bucket": Url(os.environ[BUCKET])} if BUCKET in os.environ else {})
    savers = {
        name: Saver(store_at(place), 1, world, after_commit=lambda folder: committed.set())
        for name, place in places.items()
    }

    def timed(work):
        started = time.perf_counter()
        work()
        synchronize(world.device)
        supervisor.beat()
        return max(world.gather(time.perf_counter() - started))

    def one_step():
        number, batch = next(batches)
        optimizer.update(engine.step(batch, number), run.optimizer.lr)

    def save(saver, background):
        snapshot = saver.snapshot(Progress(next(numbers), 0, "", {}))
        engine.save_state(snapshot)
        optimizer.save_state(snapshot)
        saver.save(snapshot, background, waits_for_upload=False)

    def cost(saver, background):
        step_s = statistics.median(timed(one_step) for _ in range(3))
        committed.clear()
        lost = stall = timed(lambda: save(saver, background))
        while not world.gather(committed.is_set())[0]:
            saver.check()
            lost += timed(one_step) - step_s
        saver.wait()
        return stall, lost

    seconds = defaultdict(list)
    for saver in savers.values():
        cost(saver, False)  # The first save of a launch also imports the writer.
    # These come first: once a saver has its copies in host memory, it uses them for every save.
    for _, (name, saver) in itertools.product(range(NUM_ROUNDS), savers.items()):
        seconds[name, "blocking: stall"].append(cost(saver, False)[0])
    for name, saver in savers.items():
        seconds[name, "background: first stall"].append(cost(saver, True)[0])  # It allocates those copies.
    for _, (name, saver) in itertools.product(range(NUM_ROUNDS), savers.items()):
        stall, lost = cost(saver, True)
        seconds[name, "background: stall"].append(stall)
        seconds[name, "background: lost"].append(lost)
    if world.rank == 0:
        size = sum(file.stat().st_size for file in job.folder.rglob("*.distcp"))
        devices = f"{world.size} x {device_name(world.device)}"
        heading = f"{engine.num_parameters:,} parameters, {size / 2**30:.2f} GiB, {devices}"
        print(heading, *report(seconds), sep="\n", file=supervisor.console)


def report(seconds):
    medians = {key: statistics.median(values) for key, values in seconds.items()}
    for place in ("disk", "bucket"):
        for name, values in ((name, values) for (own, name), values in seconds.items() if own == place):
            base, of = ("blocking: stall", "blocking") if place == "disk" else (name, "the disk's")
            median, spread = medians[place, name], f"({min(values):.3f} to {max(values):.3f})"
            share = median / medians["disk", base]
            yield f"{place:<8}{name:<24}{median:7.3f} s {spread}  {share:.2f} of {of}"


@contextmanager
def bucket_for_ranks(url):
    """A new key in the bucket, which is emptied at the end. Without `url`, it starts a server."""
    with ExitStack() as stack:
        if not url:
            from tests.bucket_server import Bucket

            server = stack.enter_context(Bucket())
            os.environ.update(server.environment())
            url = server.url
        key = Url.parse(url) / f"checkpoint-stall-{secrets.token_hex(4)}"
        key.check()
        stack.callback(key.remove_folder)
        os.environ[BUCKET] = str(key)
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bucket", action="store_true")
    parser.add_argument("--url")
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    has_bucket = given.bucket or given.url is not None
    run = compose([*DEFAULTS, *(SMALLER if has_bucket else ()), *given.overrides])
    with (
        tempfile.TemporaryDirectory(dir=None if run.dir_is_generated else run.run.dir) as folder,
        bucket_for_ranks(given.url) if has_bucket else nullcontext(),
    ):
        return launch(Job(run).in_folder(folder), "benchmarks.storage.checkpoint_stall:measure")


if __name__ == "__main__":
    sys.exit(main())
