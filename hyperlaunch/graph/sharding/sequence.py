"""Which rank holds which positions, and how rows reach the rank that needs them.

A slice, roll, pad or cat along the sequence only renames positions, so it moves nothing. Rows move when
a result is needed, once for the whole chain, and only those that change rank. What differs from rank to
rank is in tables of indices, so that all ranks run one graph.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.config.collectives import AllToAll
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.sharding.placement import Placed, Shard


@dataclass(eq=False)
class Moved:
    """Position i along `dim` is position `rows[i]` of `parts` laid end to end."""

    parts: list[Placed | Tensor]
    rows: np.ndarray
    dim: int
    settled: Placed | None = field(default=None, repr=False)

    @classmethod
    def of(cls, x: "Moved | Placed | Tensor", dim: int) -> "Moved":
        return x if isinstance(x, Moved) else cls([x], np.arange(x.shape[dim]), dim)

    @classmethod
    def joined(cls, items: list["Moved"]) -> "Moved":
        starts: dict[int, int] = {}
        parts: list[Placed | Tensor] = []
        rows, dim = [], items[0].dim
        for item in items:
            for part in item.parts:
                if id(part) not in starts:
                    starts[id(part)] = sum(known.shape[dim] for known in parts)
                    parts.append(part)
            renamed = np.concatenate([starts[id(part)] + np.arange(part.shape[dim]) for part in item.parts])
            rows.append(renamed[item.rows])
        return cls(parts, np.concatenate(rows), dim)

    def take(self, places: Any) -> "Moved":
        return Moved(self.parts, self.rows[places], self.dim)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.parts[0].shape
        return (*shape[: self.dim], len(self.rows), *shape[self.dim + 1 :])


class SequenceLayout:
    """With `balanced`, rank r holds stretches r and 2n-1-r of 2n, which evens out causal attention."""

    def __init__(self, recorder: Recorder, length: int, size: int, balanced: bool) -> None:
        self._recorder, self._length, self.size = recorder, length, size
        stretches = np.array_split(np.arange(length), 2 * size if balanced else size)
        self._owners = np.concatenate(
            [np.full(len(stretch), min(i, 2 * size - 1 - i)) for i, stretch in enumerate(stretches)]
        )
        bounds = [(int(each[0]), int(each[-1]) + 1) if len(each) else (0, 0) for each in stretches]
        # For each rank, the start and stop of its first stretch and of its second.
        self.stretches = [(*bounds[r], *(bounds[-1 - r] if balanced else (0, 0))) for r in range(size)]
        self.held = cache(self._held)
        self.order = cache(self._order)

    @classmethod
    def of(cls, recorder: Recorder) -> "SequenceLayout":
        """That of the recorder's step, until its attention is lowered."""
        step = recorder.step
        balanced = any(node.target is ops.attend for node in step.nodes())
        return cls(recorder, step.target.batch.seq_len, step.target.mesh.cp, balanced)

    def _held(self, length: int) -> list[np.ndarray]:
        """Each rank's positions. A longer or shorter value keeps the boundaries of the plain sequence."""
        owners = self._owner_of(np.arange(length))
        return [np.flatnonzero(owners == rank) for rank in range(self.size)]

    def _owner_of(self, positions: np.ndarray) -> np.ndarray:
        return self._owners[np.minimum(positions, self._length - 1)]

    def shard(self, dim: int, length: int) -> Shard:
        return Shard(dim, length, max(map(len, self.held(length))))

    def table(self, rows: list[np.ndarray], padding: int = 0) -> Tensor:
        """Each rank's own list of indices, padded to one length."""
        return self._recorder.constant(_stacked(rows, padding), ("cp",))

    def places_by_rank(self, length: int) -> Tensor:
        """The positions of all ranks' padded shards, laid end to end."""
        return self._recorder.constant(_stacked(self.held(length), 0).flatten())

    def _order(self, length: int) -> Tensor:
        """Where each position lies among all ranks' padded shards, laid end to end."""
        held = self.held(length)
        width, places = max(map(len, held)), np.empty(length, dtype=np.int64)
        for rank, positions in enumerate(held):
            places[positions] = rank * width + np.arange(len(positions))
        return self._recorder.constant(places)

    def all_tokens(self, x: Tensor) -> Tensor:
        """From [batch, own tokens, all heads, ...] to [batch, all tokens, own heads, ...]."""
        # [ranks, batch, tokens, heads, ...], first by the rank that gets the heads, then by the tokens' own
        arrived = self._all_to_all(x.unflatten(2, (self.size, -1)).movedim(2, 0))
        return arrived.movedim(0, 1).flatten(1, 2).index_select(1, self.order(self._length))

    def all_heads(self, x: Tensor) -> Tensor:
        """The way back from `all_tokens`."""
        by_rank = x.index_select(1, self.places_by_rank(self._length)).unflatten(1, (self.size, -1))
        return self._all_to_all(by_rank.movedim(1, 0)).movedim(0, 2).flatten(2, 3)

    def _all_to_all(self, x: Tensor) -> Tensor:
        return ops.OP_OF[AllToAll](x.contiguous(), "cp", self.size)

    def fetch(self, moved: Moved, wanted: list[np.ndarray]) -> Tensor:
        """On each rank, its `wanted` positions of `moved`."""
        dim, rows = moved.dim, [moved.rows[positions] for positions in wanted]
        pool: list[Tensor] = []
        found = [np.zeros(len(row), dtype=np.int64) for row in rows]
        start = 0
        for part in moved.parts:
            length = part.shape[dim]
            needed = [np.unique(row[(row >= start) & (row < start + length)]) - start for row in rows]
            if any(map(len, needed)):
                for source, holds in self._sources(part, dim, needed):
                    offset = sum(x.shape[dim] for x in pool)
                    for row, at, held in zip(rows, found, holds, strict=True):
                        is_here = np.isin(row - start, held)
                        at[is_here] = offset + np.searchsorted(held, row[is_here] - start)
                    pool.append(source)
            start += length
        return (torch.cat(pool, dim) if pool[1:] else pool[0]).index_select(dim, self.table(found))

    def _sources(
        self, part: Placed | Tensor, dim: int, needed: list[np.ndarray]
    ) -> list[tuple[Tensor, list[np.ndarray]]]:
        """Tensors that hold the needed rows of `part`, each with the positions that it has on each rank."""
        if isinstance(part, Tensor):
            return [(part.index_select(dim, self.table(needed)), needed)]
        held = self.held(part.shape[dim])
        sources = [(part.local, held)]
        shifts = [(rank - self._owner_of(rows)) % self.size for rank, rows in enumerate(needed)]
        for shift in sorted(set(np.unique(np.concatenate(shifts)).tolist()) - {0}):
            arriving = [rows[own == shift] for rows, own in zip(needed, shifts, strict=True)]
            sent = arriving[shift:] + arriving[:shift]
            picks = self.table([np.searchsorted(*pair) for pair in zip(held, sent, strict=True)])
            arrived = ops.permute(part.local.index_select(dim, picks), "cp", self.size, shift)
            sources.append((arrived, arriving))
        return sources


def _stacked(rows: list[np.ndarray], padding: int) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=padding) for row in rows]).astype(
        np.int64
    )
