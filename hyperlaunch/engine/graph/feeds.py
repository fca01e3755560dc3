"""A step's inputs: packed on the host into one tensor, so that a GPU gets them in one asynchronous copy."""

import math

import torch
from torch import Tensor

from hyperlaunch.config.schema.layout import max_documents
from hyperlaunch.distributed.device import upload
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import Input, InputKind, StepGraph
from hyperlaunch.graph.lowering.random_ops import is_key
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, Row, count_of
from hyperlaunch.user_code.generators import seed_of

_ALIGNMENT = 16  # bytes, at which compiled kernels expect their inputs


class Feeds:
    def __init__(self, step: StepGraph, rows: range, seed: int, resident: Batch | None = None) -> None:
        self._batch, self._rows, self._seed = step.target.batch, rows, seed
        sources = [node.meta["input"] for node in step.nodes() if node.op == "placeholder"]
        self._read_on_host = [
            name for name in step.inputs if Input(InputKind.FEED, f"host_{name}") in sources
        ]
        self._keys = sorted({source.name for source in sources if is_key(source)})
        self._resident = {name: x for name, x in (resident or {}).items() if name in step.inputs}
        self._inputs = {name: row for name, row in step.inputs.items() if name not in self._resident}
        self._counts, self._takes_positions = step.counts, step.takes_positions

    def pack(self, batch: Batch, index: int) -> Tensor:
        """The batch's `positions`, if it is packed, must be on the host."""
        self._check(batch)
        device = next(iter(batch.values())).device
        if IS_SAMPLE in self._inputs and IS_SAMPLE not in batch:
            batch = {**batch, IS_SAMPLE: torch.ones(len(self._rows), dtype=torch.bool, device=device)}
        batch = {name: batch[name].to(row.dtype) for name, row in self._inputs.items()}
        parts = [
            part
            for x in batch.values()
            for rows in upload(x, device).split(self._batch.micro_batch_size)
            for part in _aligned(rows.contiguous().view(-1).view(torch.uint8))
        ]
        first_rows = self._rows[:: self._batch.micro_batch_size]
        numbers = torch.tensor([*first_rows, *(seed_of(self._seed, index, key) for key in self._keys)])
        counts = [count_of(name, batch)[None] for name in self._counts]
        return torch.cat([*parts, *(upload(x, device).view(torch.uint8) for x in (*counts, numbers))])

    def on_host(self, batch: Batch) -> Batch:
        """What the host reads of it. Labels that lie on a GPU are all taken to count, so nothing waits."""
        given = {name: batch[name] for name in self._read_on_host}
        return {
            name: x.cpu() if x.is_cpu or name == "tokens" else torch.zeros(x.shape, dtype=x.dtype)
            for name, x in given.items()
        }

    def unpack(self, packed: Tensor, on_host: Batch | None = None) -> list[dict[str, Tensor]]:
        """Views of `packed`, by name, for each micro-batch."""
        num_rows, start = self._batch.micro_batch_size, 0
        feeds: list[dict[str, Tensor]] = [{} for _ in self._rows[::num_rows]]
        for name, row in self._inputs.items():
            size = num_rows * math.prod(row.shape) * row.dtype.itemsize
            for feed in feeds:
                feed[name] = packed[start : start + size].view(row.dtype).view(num_rows, *row.shape)
                start += size + -size % _ALIGNMENT
        numbers = iter(packed[start:].view(torch.int64).unbind())
        shared = {f"count of {name}": next(numbers) for name in self._counts}
        first_rows = [next(numbers) for _ in feeds]
        shared |= dict(zip(self._keys, numbers, strict=True))
        for feed, first_row in zip(feeds, first_rows, strict=True):
            feed |= {**shared, "first_row": first_row}
        for name, x in (on_host or {}).items():
            for feed, rows in zip(feeds, x.split(num_rows), strict=True):
                feed[f"host_{name}"] = rows
        for name, x in self._resident.items():
            for feed, rows in zip(feeds, x.split(num_rows), strict=True):
                feed[name] = rows
        return feeds

    def _check(self, batch: Batch) -> None:
        if ("positions" in batch) != ("positions" in self._inputs) and "tokens" in self._inputs:
            raise InputError(
                f"This step was built with packed={self._batch.packed}, "
                f"so it {'needs' if self._batch.packed else 'takes no'} positions."
            )
        if batch.keys() - {IS_SAMPLE} != self._inputs.keys() - {IS_SAMPLE}:
            wanted = ", ".join(name for name in self._inputs if name != IS_SAMPLE)
            raise InputError(
                f"The batch has {', '.join(batch) or 'nothing'}, and the objective takes {wanted}."
            )
        for name, x in batch.items():
            row = self._inputs.get(name, Row(torch.bool))
            shape, is_float = (len(self._rows), *row.shape), row.dtype.is_floating_point
            if x.shape != shape or (x.is_floating_point() and not is_float):
                raise InputError(
                    f"{name} is {x.dtype}{list(x.shape)}, and this rank takes "
                    f"{'numbers' if is_float else 'integers'} of shape {list(shape)}. "
                    "Pass the global batch's rows that step.rows names."
                )
        if self._batch.packed:
            self._check_positions(batch["positions"])

    def _check_positions(self, positions: Tensor) -> None:
        length = self._batch.seq_len
        if int((positions == 0).sum(1).max()) > (limit := max_documents(length)):
            raise InputError(f"A sequence of {length} tokens may hold {limit} documents. Pack fewer.")
        if not self._takes_positions and not 0 <= positions.min() <= positions.max() < length:
            raise InputError(
                f"positions must lie between 0 and {length - 1}, since the model counts its own."
            )


def _aligned(data: Tensor) -> list[Tensor]:
    padding = -len(data) % _ALIGNMENT
    return [data, data.new_zeros(padding)] if padding else [data]
