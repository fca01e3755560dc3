"""Give each op of a recurrent layer the tokens that it needs from the other ranks along `cp`.

    scan(own tokens, all heads)          all_to_all(scan(all_to_all(...): all tokens, own heads))
    conv(own tokens)                     rows of conv(own tokens, and the few ahead of them)
    conv(own tokens), with branches      as a scan, by channels: a branch's parent may end on any rank

It comes after `tensor_parallel`, since it shares out the heads that `tp` has left a rank.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.recurrent_ops import RECURRENT, causal_conv, inputs_and_rest
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.graph.sharding.placement import Placed
from hyperlaunch.graph.sharding.sequence import Moved, SequenceLayout
from hyperlaunch.passes.base import GraphPass


class ExchangeRecurrent(GraphPass):
    name = "exchange_recurrent"

    def run(self, step: StepGraph) -> str:
        nodes = [node for node in step.nodes() if node.target in RECURRENT and node.args[-1]]
        expander = NodeExpander(step)
        exchange = _Exchange(expander)
        for node in nodes:
            is_conv = node.target is causal_conv
            expander.expand(node, exchange.convolve if is_conv else partial(exchange.scan, node.target))
        return f"{len(nodes)} ops exchange tokens"


class _Exchange:
    def __init__(self, expander: NodeExpander) -> None:
        self._expander, self._layout = expander, SequenceLayout.of(expander)
        self._size, self._length = self._layout.size, expander.step.target.batch.seq_len

    def scan(self, op: Any, *args: Any) -> Tensor:
        inputs, rest = inputs_and_rest(op, args)
        num_heads = max(x.shape[2] for x in inputs)
        inputs = [self._layout.all_tokens(self._divisible(x, num_heads)) for x in inputs]
        return self._back(op(*inputs, *rest[:-1], False), num_heads)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, *rest: Any) -> Tensor:
        (positions, has_branches, _), layout, num_channels = rest, self._layout, len(weight)
        if has_branches:
            x = layout.all_tokens(self._divisible(x, num_channels))
            # The channels that only fill up are zeros, so any weight serves them.
            channels = np.arange(self._size * x.shape[2]).clip(max=num_channels - 1)
            own = self._expander.constant(channels.reshape(self._size, -1), ("cp",))
            weight, bias = weight.index_select(0, own), None if bias is None else bias.index_select(0, own)
            return self._back(
                causal_conv(x, weight, bias, silu, positions, has_branches, False), num_channels
            )

        outputs = layout.held(self._length)
        windows = [np.unique((own[:, None] - np.arange(weight.shape[1])).clip(min=0)) for own in outputs]
        placed = Placed(x, (len(x), self._length, num_channels), layout.shard(1, self._length))
        fetched = layout.fetch(Moved.of(placed, 1), windows)
        positions = None if positions is None else positions.index_select(1, layout.table(windows))
        # What it gives for the tokens ahead of a stretch is wrong, and is left out.
        picks = layout.table([np.searchsorted(*pair) for pair in zip(windows, outputs, strict=True)])
        return causal_conv(fetched, weight, bias, silu, positions, False, False).index_select(1, picks)

    def _divisible(self, x: Tensor, num_heads: int) -> Tensor:
        """With as many heads or groups in dim 2 for each rank. Groups repeat, and zeros fill the heads up."""
        missing = -num_heads % self._size
        count = num_heads if missing else math.lcm(x.shape[2], self._size)
        if count > x.shape[2]:
            x = x.repeat_interleave(count // x.shape[2], 2)
        return F.pad(x, (0, 0) * (x.dim() - 3) + (0, missing)) if missing else x

    def _back(self, output: Tensor, num_heads: int) -> Tensor:
        output = self._layout.all_heads(output)
        return output if output.shape[2] == num_heads else output[:, :, :num_heads].contiguous()
