"""A scan over documents that branch, one level of their trees at a time.

    segments    p p | a a | b b | d d          level 0:  p p | d d          from zeros
    parents      -     p     p     -           level 1:  a a | b b          from the last state of p

The host has the positions, so it lists the levels without waiting for the device. How many states there are
depends on the batch, so forward keeps none, and backward runs it again.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.graph.lowering.recurrent.fla_kernels import CHUNK
from hyperlaunch.graph.lowering.recurrent.inputs import ScanInputs, Sequences
from hyperlaunch.nn.recurrent.segments import segments_of


class _Level(NamedTuple):
    places: Tensor  # of its tokens, in all rows laid end to end
    parents: Tensor  # of its segments, counted within the level before
    sequences: Sequences

    def take(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.places)[None]

    def put(self, whole: Tensor, part: Tensor) -> None:
        whole.flatten(0, 1).index_copy_(0, self.places, part[0])


def forward(form: Any, x: ScanInputs, scale: float, device: str, positions: Tensor) -> Tensor:
    output = x.v.new_empty(x.v.shape)
    for level, _, own_output, _ in _run_levels(form, x, scale, device, positions):
        level.put(output, own_output)
    return output


def backward(
    form: Any, x: ScanInputs, scale: float, device: str, positions: Tensor, of_output: Tensor
) -> ScanInputs:
    done = [(level, own, kept) for level, own, _, kept in _run_levels(form, x, scale, device, positions)]
    gradients, of_last_states = [each.new_empty(each.shape) for each in x.tensors], None
    while done:
        level, own, kept = done.pop()
        of_own, of_first_states = form.backward(
            own, scale, device, kept, level.take(of_output), level.sequences, of_last_states
        )
        for whole, part in zip(gradients, of_own.tensors, strict=True):
            level.put(whole, part)
        if done:
            of_last_states = of_first_states.new_zeros((len(done[-1][0].parents), *of_first_states.shape[1:]))
            of_last_states.index_add_(0, level.parents, of_first_states)
    return ScanInputs(*gradients)


def _run_levels(
    form: Any, x: ScanInputs, scale: float, device: str, positions: Tensor
) -> Iterator[tuple[_Level, ScanInputs, Tensor, list[Tensor]]]:
    """Each level with its first states, its inputs, its output and what its backward needs."""
    last_states = None
    for level in _levels(positions.long().numpy().tobytes(), len(positions), x.v.device):
        if last_states is not None:
            first_states = last_states.index_select(0, level.parents)
            level = level._replace(sequences=level.sequences._replace(first_states=first_states))
        own = ScanInputs(*map(level.take, x.tensors))
        output, kept, last_states = form.forward(own, scale, device, level.sequences)
        yield level, own, output, kept


@lru_cache(maxsize=8)  # All layers of a micro-batch ask for the same.
def _levels(positions: bytes, num_rows: int, device: torch.device) -> list[_Level]:
    def upload(numbers: Any) -> Tensor:
        table = torch.as_tensor(np.asarray(numbers, np.int64))
        return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table

    segments = segments_of(np.frombuffer(positions, np.int64).reshape(num_rows, -1), True)
    depth, levels = max(each.level for each in segments), []
    number_in_level: dict[int, int] = {}
    for level in range(depth + 1):
        members = {index: each for index, each in enumerate(segments) if each.level == level}
        number_in_level |= {index: number for number, index in enumerate(members)}
        sizes = [each.stop - each.start for each in members.values()]
        ends = tuple(accumulate(sizes, initial=0))
        chunks = [(number, chunk) for number, size in enumerate(sizes) for chunk in range(-(-size // CHUNK))]
        places = np.concatenate([np.arange(each.start, each.stop) for each in members.values()])
        parents = [number_in_level.get(each.parent, 0) for each in members.values()]
        sequences = Sequences(ends, upload(ends), upload(chunks), are_continued=level < depth)
        levels.append(_Level(upload(places), upload(parents), sequences))
    return levels
