"""A step's inputs: packed on the host into one tensor, so that a GPU gets them in one asynchronous copy."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from hyperlaunch.config.schema.layout import max_documents
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.graph.lowering.random_ops import is_key
from hyperlaunch.runtime.device import upload


def seed_of(*parts: object) -> int:
    """32 bits that depend on the parts alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


class Feeds:
    def __init__(self, step: StepGraph, rows: range, seed: int) -> None:
        self._batch, self._rows, self._seed = step.target.batch, rows, seed
        sources = (node.meta["input"] for node in step.nodes() if node.op == "placeholder")
        self._keys = sorted({source.name for source in sources if is_key(source)})
        self._takes_positions = step.takes_positions
        self._names = ["tokens", "labels", *(["positions"] if self._batch.packed else [])]

    def pack(self, tokens: Tensor, labels: Tensor, positions: Tensor | None, index: int) -> Tensor:
        """`positions` must be on the host."""
        if (positions is not None) != self._batch.packed:
            raise InputError(
                f"This step was built with packed={self._batch.packed}, "
                f"so it {'needs' if self._batch.packed else 'takes no'} positions."
            )
        given = [tokens, labels, *([] if positions is None else [positions])]
        self._check(given)
        first_rows = self._rows[:: self._batch.micro_batch_size]
        numbers = torch.tensor([*first_rows, *(seed_of(self._seed, index, key) for key in self._keys)])
        parts = [*(x.flatten().long() for x in given), (labels >= 0).sum()[None], numbers]
        return torch.cat([upload(part, tokens.device) for part in parts])

    def unpack(self, packed: Tensor, host_positions: Tensor | None = None) -> list[dict[str, Tensor]]:
        """Views of `packed`, by name, for each micro-batch."""
        shape = (len(self._names), -1, self._batch.micro_batch_size, self._batch.seq_len)
        end = len(self._names) * len(self._rows) * self._batch.seq_len
        by_batch = packed[:end].view(shape).unbind(1)
        num_tokens, *numbers = packed[end:].unbind()
        shared = {"num_tokens": num_tokens, **dict(zip(self._keys, numbers[len(by_batch) :], strict=True))}
        feeds = [
            {**shared, "first_row": first_row, **dict(zip(self._names, rows, strict=True))}
            for rows, first_row in zip(by_batch, numbers, strict=False)
        ]
        if host_positions is not None:
            for feed, rows in zip(feeds, host_positions.split(self._batch.micro_batch_size), strict=True):
                feed["host_positions"] = rows
        return feeds

    def _check(self, given: Sequence[Tensor]) -> None:
        shape = (len(self._rows), self._batch.seq_len)
        for name, x in zip(self._names, given, strict=True):
            if x.shape != shape or x.is_floating_point():
                raise InputError(
                    f"{name} is {x.dtype}{list(x.shape)}, "
                    f"and this rank takes integers of shape {list(shape)}. "
                    "Pass the global batch's rows that step.rows names."
                )
        limit = max_documents(shape[1])
        if self._batch.packed and int((given[2] == 0).sum(1).max()) > limit:
            raise InputError(f"A sequence of {shape[1]} tokens may hold {limit} documents. Pack fewer.")
        if (
            self._batch.packed
            and not self._takes_positions
            and not 0 <= given[2].min() <= given[2].max() < shape[1]
        ):
            raise InputError(
                f"positions must lie between 0 and {shape[1] - 1}, since the model counts its own."
            )
