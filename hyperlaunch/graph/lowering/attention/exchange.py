"""How a rank's queries meet the keys of the other ranks along `cp`.

| mode | what travels | from |
|---|---|---|
| all_gather | all keys and values, in forward and again in backward | Llama 3, arXiv:2407.21783 |
| all_to_all | the sequence, in exchange for heads, and the output back | Ulysses, arXiv:2309.14509 |
| ring | one rank's keys and values at a time, beside the compute | arXiv:2310.01889 |
| halo | for a sliding window in any mode, only the keys that it covers | |
"""

import math
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.lowering.attention.kernels import KernelChooser, LocalAttention, Results, Stretches
from hyperlaunch.graph.lowering.attention.modes import choose_mode
from hyperlaunch.graph.sharding.placement import Placed, gather
from hyperlaunch.graph.sharding.sequence import Moved, SequenceLayout


class Exchange:
    """Writes out attention whose queries, keys and values are this rank's part of the sequence."""

    def __init__(self, expander: NodeExpander, kernels: KernelChooser) -> None:
        self._expander, self._kernels, self._target = expander, kernels, expander.step.target
        self._size, self._length = self._target.mesh.cp, self._target.batch.seq_len
        self._layout = SequenceLayout(expander, self._length, self._size, balanced=True)
        self._own: Stretches = tuple(self._layout.stretches)
        self._halos = cache(self._find_halos)
        self.counts: Counter[str] = Counter()

    def __call__(self, split: LocalAttention) -> Results:
        mode = choose_mode(split, self._target, self._expander.label.source)
        self.counts[mode] += 1
        modes = {"all_gather": self._gather, "all_to_all": self._swap, "ring": self._ring, "halo": self._halo}
        return modes[mode](split)

    def _gather(self, split: LocalAttention) -> Results:
        order, before = self._layout.order(self._length), self._expander.label
        # Whole keys and values would undo the saving in memory, so backward gathers them again.
        self._expander.label = replace(before, recompute=True)
        gathered = [gather(x, 1, "cp", self._size) for x in (split.key, split.value)]
        key, value = (x.index_select(1, order) for x in gathered)
        self._expander.label = before
        return self._kernels(replace(split, key=key, value=value, queries=self._own))

    def _ring(self, split: LocalAttention) -> Results:
        pieces: Any = [self._own[-step:] + self._own[:-step] for step in range(self._size)]
        return self._kernels(replace(split, queries=self._own, pieces=pieces))

    def _halo(self, split: LocalAttention) -> Results:
        stretches, wanted = self._halos(split.attention.window)
        both = torch.cat([split.key, split.value], -1)
        shape = (len(both), self._length, *both.shape[2:])
        fetched = self._layout.fetch(
            Moved.of(Placed(both, shape, self._layout.shard(1, self._length)), 1), wanted
        )
        width = split.key.shape[3]
        key, value = fetched[..., :width], fetched[..., width:]
        return self._kernels(replace(split, key=key, value=value, queries=self._own, pieces=[stretches]))

    def _find_halos(self, window: int) -> tuple[Stretches, list[np.ndarray]]:
        """Each rank's stretches with the keys ahead of them that the window covers."""
        found = tuple((max(a - window + 1, 0), b, max(c - window + 1, b), d) for a, b, c, d in self._own)
        return found, [np.r_[a:b, c:d] for a, b, c, d in found]

    def _swap(self, split: LocalAttention) -> Results:
        key_heads = split.key.shape[2]
        repeats = math.lcm(key_heads, self._size) // key_heads
        inputs = [
            split.query,
            *(x.repeat_interleave(repeats, 2) if repeats > 1 else x for x in (split.key, split.value)),
        ]
        query, key, value = map(self._layout.all_tokens, inputs)
        tables = split.attention.tables
        operands = [x if index in tables else self._own_heads(x) for index, x in enumerate(split.operands)]
        sinks = None if split.sinks is None else self._own_heads(split.sinks)
        attention = replace(split.attention, is_split=False)
        whole = LocalAttention(
            attention, query, key, value, operands, sinks, split.positions, split.needs_sums
        )
        output, sums = self._kernels(whole)
        if sums is None or not split.needs_sums:
            return self._layout.all_heads(output), None
        return self._layout.all_heads(output), self._layout.all_heads(sums.mT).mT

    def _own_heads(self, x: Tensor) -> Tensor:
        if x.shape[1] == 1:
            return x
        return x.index_select(
            1, self._expander.constant(np.arange(x.shape[1]).reshape(self._size, -1), ("cp",))
        )
