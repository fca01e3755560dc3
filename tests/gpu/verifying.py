"""`python -m tests.gpu.verifying FAULT OVERRIDES...` is `hyperlaunch verify`, with a planted fault or `none`.

To save time, all ranks use the first GPU, so that they share their compiled regions, and a difference is not
traced to its pass. cuDNN's tiles shrink with the sequences, or it would get none.
"""

import sys
from functools import partial

import torch

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.device import claim
from hyperlaunch.distributed.host_link import HostLink
from hyperlaunch.distributed.transport import nccl
from hyperlaunch.engine.graph import programs
from hyperlaunch.graph.lowering.attention import cudnn
from hyperlaunch.launch.start import launch
from hyperlaunch.verify import compare


def none(job, world, supervisor):
    world.device = claim("cuda", 0)
    cudnn.LEAST_TILE = 32
    compare._Trial._blame = lambda *_: ""
    compare.verify(job, world, supervisor)


def with_free_programs(*arguments):
    """No fault: a program for shorter rows costs nothing, so even a small run has some."""
    programs._price = lambda step: 1
    none(*arguments)


def wrong_argument(*arguments):
    """The matmul that adds a micro-batch's weight gradient to the sum overwrites the sum instead."""
    plain = torch.addmm

    def addmm(*args, **kwargs):
        return (partial(plain, beta=0) if "out_dtype" in kwargs else plain)(*args, **kwargs)

    torch.addmm = addmm
    none(*arguments)


def missing_wait(*arguments):
    """Compute goes on without waiting for NCCL."""
    plain = nccl._wait_for
    nccl._wait_for = lambda works, *tensors: plain([], *tensors)
    none(*arguments)


def early_free(*arguments):
    """A copy to the host does not hold its source, so the allocator hands that on too early."""
    plain = HostLink.to_host
    HostLink.to_host = lambda link, tensors, *into: plain(link, list(map(_not_held, tensors)), *into)
    none(*arguments)


def _not_held(x):
    storage = x.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), x.device, storage.nbytes())
    return x.new_empty(0).set_(same, x.storage_offset(), x.shape, x.stride())


if __name__ == "__main__":
    fault, *overrides = sys.argv[1:]
    sys.exit(launch(Job(compose(overrides)), f"tests.gpu.verifying:{fault}", own_folder=False))
