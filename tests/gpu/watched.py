"""The trainer, on the stand-in, with its steps, its memory and its wrong strides noted in the trace.

`python -m tests.gpu.watched OVERRIDES...` starts it through the launcher. A plan is for full rows, so it
runs all padding. With the variable TRIMS_PADDING it runs none, on as many programs as spare any.
"""

import ctypes
import json
import os
import sys

import torch

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.data.samples import Samples
from hyperlaunch.engine import batches
from hyperlaunch.engine.graph import programs
from hyperlaunch.engine.graph.executor import Executor
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import tensors, value
from hyperlaunch.launch.start import launch
from hyperlaunch.optim.build import CustomOptimizer
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.train import trainer
from hyperlaunch.train.preflight import preflight


def note(kind, text):
    ctypes.CDLL("libcuda.so.1").stand_in_note(f"{kind}\t{text}".encode())


def note_step():
    stats = torch.cuda.memory_stats()
    figures = [stats[name] for name in ("allocated_bytes.all.peak", "reserved_bytes.all.peak")]
    note("step", json.dumps([*figures, stats["num_alloc_retries"]]))


def train(job, world, supervisor, after_step=lambda: None):
    kind = Optimizer if job.optimizer.config.target is None else CustomOptimizer
    prepare, update = Executor._function, kind.update

    def noted_update(*args):
        update(*args)
        note_step()
        after_step()

    Executor._function = lambda executor, node: _checked(node, prepare(executor, node))
    kind.update = noted_update
    if os.environ.get("TRIMS_PADDING"):
        programs._price = lambda step: 1
    else:
        Samples.longest = lambda samples, seq_len: seq_len
        batches._lengths = lambda samples, seq_len, indices, stop: [seq_len] * len(indices)
    trainer.train(job, world, supervisor)


def _checked(node, function):
    """A compiled region trusts the graph's strides, so each op must give what the graph says."""
    if node.target in (ops.launch, ops.send, ops.receive):  # These give no tensors yet.
        return function
    is_checked = False

    def call(*args, **kwargs):
        nonlocal is_checked
        result = function(*args, **kwargs)
        for real, expected in [] if is_checked else zip(tensors(result), tensors(value(node)), strict=True):
            # Attention also returns scalars and states for dropout, which nothing reads.
            if real.numel() > 2 and _layout(real) != _layout(expected):
                note("wrong_layout", f"{node.target} gives {_layout(real)}, not {_layout(expected)}")
        is_checked = True
        return result

    return call


def _layout(x):
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return list(x.shape), strides, x.dtype, x.device.type


if __name__ == "__main__":
    sys.exit(launch(Job(compose(sys.argv[1:])), "tests.gpu.watched:train", preflight=preflight))
