"""What the update holds and moves on a rank, from the step's graph alone."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.optim import formats
from hyperlaunch.optim.chunks import Chunk, Weights, chunks_of
from hyperlaunch.optim.muon_rounds import Round, rounds_of, takes_muon, working_dtype
from hyperlaunch.optim.own import state_bytes_for_a_weight

_PASSES = {"fp32": 0, "bf16": 6, "int8": 28}  # over a moment in fp32, to decode and encode it
_CALLS = {"fp32": 0, "bf16": 4, "int8": 22}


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


def weights_of(step: StepGraph, names: Iterable[str], config: OptimizerConfig) -> dict[str, Weights]:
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


def bytes_for_a_weight(config: OptimizerConfig, search_path: Sequence[str] = ()) -> float:
    """Of the state, roughly. For Muon it is that of a matrix."""
    if config.target is not None:
        return state_bytes_for_a_weight(config, search_path)
    return formats.BYTES[config.state_dtype] * config.num_moments


def footprint(
    step: StepGraph, stage: int, config: OptimizerConfig, search_path: Sequence[str] = ()
) -> Footprint:
    target, offload = step.target, step.target.config.offload
    names = [name for name, spec in step.state.items() if spec.trainable and stage in spec.stages]
    weights = weights_of(step, names, config)
    sizes = [each.size for each in weights.values()]
    if config.target is not None:  # torch's optimizers make about two temporaries of each tensor, or of all
        state = int(sum(sizes) * bytes_for_a_weight(config, search_path))
        scratch = 4 * (sum(sizes) if target.hardware.device == "cuda" else 2 * max(sizes, default=0))
        return Footprint(state, 0, state, scratch, 24 * sum(sizes) + 4 * state, 10 * len(sizes))
    chunks = chunks_of(weights, config, offload, target.hardware.device)
    state = sum(chunk.state_bytes for chunk in chunks)
    copies = [chunk.state_bytes * offload.optimizer + 4 * chunk.size * offload.weights for chunk in chunks]
    rounds = rounds_of(step, stage) if config.kind == "muon" else []
    # One chunk arrives, one is worked on, and one leaves. A matrix is held four times over as it iterates.
    scratch = 3 * max(copies, default=0) + max(map(_decoded_bytes, chunks), default=0)
    for each in rounds:
        count = max(target.mesh.size(each.replica_axes) + 1, 6) * target.mesh.size(each.shard_axes)
        scratch = max(scratch, count * each.size * working_dtype(target).itemsize)
    # The kernel reads the gradient, and reads and writes the weight and each moment.
    traffic = sum(4 * x.size * (3 + len(x.moments) * (2 + _PASSES[x.state_dtype])) for x in chunks)
    return Footprint(
        device=0 if offload.optimizer else state,
        host=state if offload.optimizer else 0,
        saved=sum(4 * chunk.size * len(chunk.moments) for chunk in chunks),
        scratch=scratch,
        traffic=traffic,
        num_calls=30 + len(step.state) + sum(len(x.moments) * _CALLS[x.state_dtype] for x in chunks),
        copies=[size for size in copies if size],
        rounds=rounds,
    )


def _decoded_bytes(chunk: Chunk) -> int:
    count = {"fp32": 0, "bf16": len(chunk.moments), "int8": len(chunk.moments) + 1.2}[chunk.state_dtype]
    return int(4 * chunk.size * count)
