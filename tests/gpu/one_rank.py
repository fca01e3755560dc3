"""`python -m tests.gpu.one_rank STEPS OVERRIDES...` trains the rank that $RANK and $WORLD_SIZE name, alone.

It runs the real trainer over the real ProcessGroupNCCL, on the stand-in, and ends before anything is saved.
"""

import copy
import json
import os
import sys

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the backend "fake")

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.build import build_engine
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.run_folder.checkpoint import base
from hyperlaunch.train import setup, trained_tokens
from tests.gpu import watched


class AnsweringStore(dist.Store):
    """Whatever id of a communicator another rank would have set is there."""

    def get(self, key):
        return b"\1" * 128

    def set(self, key, value):
        pass

    def add(self, key, value):
        return value

    def wait(self, *keys):
        pass

    def check(self, keys):
        return False

    def clone(self):
        return self


_STORE = AnsweringStore()  # torch would not keep it alive


class LoneWorld(World):
    """The other ranks say what this one says."""

    def gather(self, value):
        return [json.loads(json.dumps(value))] * self.size

    def side_group(self):
        return None


def join_alone(backend, rank, world_size):
    # torch's watchdog threads would look for the other ranks in the store.
    os.environ.update(TORCH_NCCL_ENABLE_MONITORING="0", TORCH_NCCL_PROPAGATE_ERROR="0")
    os.environ.update(TORCH_NCCL_DUMP_ON_TIMEOUT="0")
    dist.init_process_group(backend, store=_STORE, rank=rank, world_size=world_size)


def main(num_steps, *overrides):
    job, steps = Job(compose(list(overrides))), iter(range(1, int(num_steps)))
    join_alone("fake", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    os.makedirs(job.folder, exist_ok=True)
    # The other ranks would read their shares of a frozen base.
    base._checksums = lambda files, names, world: dict.fromkeys(names, "")
    # The base's files hold zeros, so every token would seem to be one that it has never learned.
    trained_tokens._untrained_tokens = lambda *_: []
    # The engine is this rank's own. Ahead of it, the process also does rank 0's work on the run folder.
    own = LoneWorld.join("cuda", 600)
    world = copy.copy(own)
    world.rank = 0
    setup.build_engine = lambda spec, model, batch, _, **more: build_engine(spec, model, batch, own, **more)
    watched.train(job, world, Supervisor(), after_step=lambda: next(steps, None) or os._exit(0))


if __name__ == "__main__":
    main(*sys.argv[1:])
