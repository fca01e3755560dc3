"""What the update holds and moves on a rank, from the step's graph alone."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hyperlaunch.config.job import OptimizerSpec
from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import ModelLayout, StepGraph
from hyperlaunch.optim import formats
from hyperlaunch.optim.chunks import Chunk, Weights, chunks_of
from hyperlaunch.optim.custom import state_bytes_for_a_weight
from hyperlaunch.optim.moments import compiles_formats
from hyperlaunch.optim.muon_rounds import Round, rounds_of, takes_muon, working_dtype


class _Coding(NamedTuple):
    """What it takes to decode and encode a chunk's moment."""

    num_passes: float  # over it in fp32
    num_calls: int
    num_temporaries: float  # of its size, beside the decoded moments


_EAGER = {"fp32": _Coding(0, 0, 0), "bf16": _Coding(6, 4, 0), "int8": _Coding(28, 22, 1.2)}
_COMPILED = {"fp32": _Coding(0, 0, 0), "bf16": _Coding(3, 2, 0), "int8": _Coding(2.6, 2, 0)}


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    device: int = 0  # the state that stays there
    host: int = 0
    saved: int = 0  # the state as a checkpoint has it
    scratch: int = 0  # on the device, while the update runs
    traffic: int = 0  # through the device's memory
    num_calls: int = 0
    copies: Sequence[int] = ()  # each comes from the host and goes back
    rounds: Sequence[Round] = field(default_factory=list)


def weights_of(step: ModelLayout, names: Iterable[str], config: OptimizerConfig) -> dict[str, Weights]:
    if config.kind == "muon" and not any(takes_muon(step, name) for name in step.state):
        raise InputError(
            "optimizer=muon finds no matrix that trains in the model's blocks. Use optimizer=adamw."
        )
    weights, mesh = {}, step.target.mesh
    for name in names:
        spec = step.state[name]
        rule = "adamw" if config.kind == "muon" and not takes_muon(step, name) else config.kind
        has_blocks = len(spec.shape) > 1 and not any(width % formats.BLOCK for width in spec.widths(mesh))
        weights[name] = Weights(math.prod(spec.local_shape(mesh)), rule, has_blocks)
    return weights


def bytes_for_a_weight(spec: OptimizerSpec) -> float:
    """Of the state and the average, roughly. For Muon it is that of a matrix."""
    return _state_bytes_for_a_weight(spec) + 4 * spec.keeps_average


def _state_bytes_for_a_weight(spec: OptimizerSpec) -> float:
    if spec.config.target is not None:
        return state_bytes_for_a_weight(spec.config, spec.search_path)
    return formats.BYTES[spec.config.state_dtype] * spec.config.num_moments


def footprint(step: StepGraph, stage: int, spec: OptimizerSpec) -> Footprint:
    """A moving average lies where the weights do, and its update reads both."""
    found = _of_the_update(step, stage, spec)
    if not spec.keeps_average:
        return found
    trained = [x for x in step.state.values() if x.trainable and stage in x.stages]
    size = 4 * sum(math.prod(x.local_shape(step.target.mesh)) for x in trained)
    if step.target.config.offload.weights:
        return replace(found, host=found.host + size, saved=found.saved + size)
    return replace(
        found, device=found.device + size, saved=found.saved + size, traffic=found.traffic + 3 * size
    )


def _of_the_update(step: StepGraph, stage: int, optimizer: OptimizerSpec) -> Footprint:
    config = optimizer.config
    target, offload = step.target, step.target.config.offload
    names = [name for name, spec in step.state.items() if spec.trainable and stage in spec.stages]
    weights = weights_of(step, names, config)
    sizes = [each.size for each in weights.values()]
    if config.target is not None:  # torch's optimizers make about two temporaries of each tensor, or of all
        state = int(sum(sizes) * _state_bytes_for_a_weight(optimizer))
        scratch = 4 * (sum(sizes) if target.hardware.device == "cuda" else 2 * max(sizes, default=0))
        return Footprint(state, 0, state, scratch, 24 * sum(sizes) + 4 * state, 10 * len(sizes))
    chunks = chunks_of(weights, config, offload, target.hardware.device)
    codings = _COMPILED if compiles_formats(target) else _EAGER
    state = sum(chunk.state_bytes for chunk in chunks)
    copies = [chunk.state_bytes * offload.optimizer + 4 * chunk.size * offload.weights for chunk in chunks]
    rounds = rounds_of(step, stage) if config.kind == "muon" else []
    # One chunk arrives, one is worked on, and one leaves. A matrix is held four times over as it iterates.
    scratch = 3 * max(copies, default=0) + max(
        (_decoded_bytes(x, codings[x.state_dtype]) for x in chunks), default=0
    )
    for each in rounds:
        count = max(target.mesh.size(each.replica_axes) + 1, 6) * target.mesh.size(each.shard_axes)
        scratch = max(scratch, count * each.size * working_dtype(target).itemsize)
    # The kernel reads the gradient, and reads and writes the weight and each moment.
    traffic = sum(4 * x.size * (3 + len(x.moments) * (2 + codings[x.state_dtype].num_passes)) for x in chunks)
    return Footprint(
        device=0 if offload.optimizer else state,
        host=state if offload.optimizer else 0,
        saved=sum(4 * chunk.size * len(chunk.moments) for chunk in chunks),
        scratch=scratch,
        traffic=int(traffic),
        num_calls=30
        + len(step.state)
        + sum(len(x.moments) * codings[x.state_dtype].num_calls for x in chunks),
        copies=[size for size in copies if size],
        rounds=rounds,
    )


def _decoded_bytes(chunk: Chunk, coding: _Coding) -> int:
    count = 0 if chunk.state_dtype == "fp32" else len(chunk.moments) + coding.num_temporaries
    return int(4 * chunk.size * count)
