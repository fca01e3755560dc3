"""A step's inputs: packed on the host into one tensor, so that a GPU gets them in one asynchronous copy."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from hyperlaunch.distributed.device import upload
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import PLACES, Input, InputKind, StepGraph
from hyperlaunch.graph.lowering.random_ops import is_key
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, Row, count_of
from hyperlaunch.user_code.generators import seed_of

_ALIGNMENT = 16  # bytes, at which compiled kernels expect their inputs


class Feeds:
    """Those of one program. Its rows are some of a rank's, cut to its length."""

    def __init__(self, step: StepGraph, seed: int, resident: Batch | None = None) -> None:
        self._batch, self._seed = step.target.batch, seed
        sources = [node.meta["input"] for node in step.nodes() if node.op == "placeholder"]
        self._read_on_host = [
            name for name in step.inputs if Input(InputKind.FEED, f"host_{name}") in sources
        ]
        self._keys = sorted({source.name for source in sources if is_key(source)})
        self._resident = {name: x for name, x in (resident or {}).items() if name in step.inputs}
        self._inputs = {name: row for name, row in step.inputs.items() if name not in self._resident}
        self._inputs |= {PLACES: Row(torch.int64)} if Input(InputKind.FEED, PLACES) in sources else {}
        self._counts, self._takes_positions = step.counts, step.takes_positions

    def pack(self, batch: Batch, rows: slice, index: int) -> Tensor:
        """The counts are those of all rows. The batch's `positions`, if it is packed, must be on the host."""
        device = next(iter(batch.values())).device
        batch = {name: batch[name].to(row.dtype) for name, row in self._inputs.items()}
        own = {name: self._cut(name, x[rows]) for name, x in batch.items()}
        if self._batch.packed:
            self._check_positions(own["positions"])
        parts = [
            part
            for x in own.values()
            for rows in upload(x, device).split(self._batch.micro_batch_size)
            for part in _aligned(rows.contiguous().view(-1).view(torch.uint8))
        ]
        keys = [torch.tensor([seed_of(self._seed, index, key) for key in self._keys])] if self._keys else []
        counts = [count_of(name, batch)[None] for name in self._counts]
        return torch.cat([*parts, *(upload(x, device).view(torch.uint8) for x in (*counts, *keys))])

    def on_host(self, batch: Batch, rows: slice) -> Batch:
        """What the host reads of it. Labels that lie on a GPU are all taken to count, so nothing waits."""
        given = {name: self._cut(name, batch[name][rows]).contiguous() for name in self._read_on_host}
        return {
            name: x.cpu() if x.is_cpu or name == "tokens" else torch.zeros(x.shape, dtype=x.dtype)
            for name, x in given.items()
        }

    def unpack(self, packed: Tensor, rows: slice, on_host: Batch | None = None) -> list[dict[str, Tensor]]:
        """Views of `packed`, by name, for each micro-batch."""
        num_rows, start = self._batch.micro_batch_size, 0
        feeds: list[dict[str, Tensor]] = [{} for _ in range(rows.start, rows.stop, num_rows)]
        for name, row in self._inputs.items():
            size = num_rows * math.prod(row.shape) * row.dtype.itemsize
            for feed in feeds:
                feed[name] = packed[start : start + size].view(row.dtype).view(num_rows, *row.shape)
                start += size + -size % _ALIGNMENT
        names = [*(f"count of {name}" for name in self._counts), *self._keys]
        shared = dict(zip(names, packed[start:].view(torch.int64).unbind(), strict=True))
        whole = {f"host_{name}": x for name, x in (on_host or {}).items()}
        whole |= {name: x[rows, : self._batch.seq_len] for name, x in self._resident.items()}
        for number, feed in enumerate(feeds):
            feed |= shared | {name: x.narrow(0, number * num_rows, num_rows) for name, x in whole.items()}
        return feeds

    def _cut(self, name: str, x: Tensor) -> Tensor:
        shape = self._inputs[name].shape
        return x[:, : shape[0]] if shape else x

    def _check_positions(self, positions: Tensor) -> None:
        length = self._batch.seq_len
        if int((positions == 0).sum(1).max()) > (limit := self._batch.most_documents):
            raise InputError(f"A sequence of {length} tokens may hold {limit} documents. Pack fewer.")
        if not self._takes_positions and not 0 <= positions.min() <= positions.max() < length:
            raise InputError(
                f"positions must lie between 0 and {length - 1}, since the model counts its own."
            )


def check_batch(batch: Batch, inputs: Mapping[str, Row], num_rows: int, packed: bool) -> None:
    """Refuse a batch that a user's loop has made, unless it is this rank's rows of the `inputs`."""
    if ("positions" in batch) != ("positions" in inputs) and "tokens" in inputs:
        raise InputError(
            f"This step was built with packed={packed}, so it {'needs' if packed else 'takes no'} positions."
        )
    if batch.keys() - {IS_SAMPLE} != inputs.keys() - {IS_SAMPLE}:
        wanted = ", ".join(name for name in inputs if name != IS_SAMPLE)
        raise InputError(f"The batch has {', '.join(batch) or 'nothing'}, and the objective takes {wanted}.")
    for name, x in batch.items():
        row = inputs.get(name, Row(torch.bool))
        shape, is_float = (num_rows, *row.shape), row.dtype.is_floating_point
        if x.shape != shape or (x.is_floating_point() and not is_float):
            raise InputError(
                f"{name} is {x.dtype}{list(x.shape)}, and this rank takes "
                f"{'numbers' if is_float else 'integers'} of shape {list(shape)}. "
                "Pass the global batch's rows that step.rows names."
            )


def _aligned(data: Tensor) -> list[Tensor]:
    padding = -len(data) % _ALIGNMENT
    return [data, data.new_zeros(padding)] if padding else [data]
