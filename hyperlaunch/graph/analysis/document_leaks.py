"""Run a packed forward graph on made-up weights, to see whether one document's tokens reach another's logits.

It runs on the CPU in float64, where a value that is masked, or cancelled exactly, leaves no trace.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input, op_name
from hyperlaunch.graph.ir.step import InputKind, StepGraph, state_name, value
from hyperlaunch.graph.lowering.attention import same_document

_TOLERANCE = 1e-9  # of the change in the documents whose tokens were replaced
_RANK = 8  # of the made-up weights of linear layers, which keeps a large model cheap

ReadBuffer = Callable[[str, tuple[int, ...], Tensor], None]


class NotShown(Exception):
    """The graph did not run in a way that shows anything."""


def leaks(step: StepGraph, fill: ReadBuffer | None) -> bool:
    """`fill` gives the model's buffers, which may hold masks. Without it they are made up too."""
    batch = step.target.batch
    length, shape = batch.seq_len, (batch.micro_batch_size, batch.seq_len)
    places = torch.arange(length).expand(shape)
    # Documents of one, two and three tokens, between long ones that end at no round number.
    begins = torch.isin(
        places, torch.tensor([0, 1, 3, length // 3 + 2, length // 3 + 5, 3 * length // 4 + 1])
    )
    positions = places - (places * begins).cummax(1).values
    is_odd = begins.cumsum(1) % 2 == 1

    forward = _Forward(step, fill, positions)
    tokens = torch.randint(forward.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    expected = forward(tokens)
    for is_replaced in (is_odd, ~is_odd):
        found = forward(tokens.where(~is_replaced, (tokens + 1) % forward.vocab_size))
        change = (found - expected).nan_to_num(0.0).abs().amax(-1)
        inside, outside = (change.where(mask, 0).max() for mask in (is_replaced, ~is_replaced))
        if outside > _TOLERANCE * inside:
            return True
        if is_replaced.any() and not inside:
            raise NotShown("its logits do not change with the tokens")
    return False


class _Forward:
    def __init__(self, step: StepGraph, fill: ReadBuffer | None, positions: Tensor) -> None:
        self._step, self._fill, self._positions = step, fill, positions
        logits = first_input(step.graph.find_nodes(op="call_function", target=ops.cross_entropy)[0])
        self.vocab_size = min(value(logits).shape[-1], 256)
        # The output layer mixes no positions, and its result is by far the largest.
        self._last = first_input(logits) if _is_linear_layer(logits) else logits
        needed = set(trace_back([self._last], lambda node: node.op == "call_function")[0])
        self._nodes = [node for node in step.graph.nodes if node in needed]
        self._last_reader = {source: node for node in self._nodes for source in node.all_input_nodes}

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        values: dict[Node, Any] = {}

        def read(node: Node) -> Any:
            return self._input(node, tokens) if node.op == "placeholder" else values[node]

        with torch.random.fork_rng(devices=[]):
            for node in self._nodes:
                try:
                    values[node] = map_aggregate(self._run(node, read), _in_float64)
                except Exception as error:
                    reason = str(error).strip().partition("\n")[0].rstrip(".")
                    raise NotShown(
                        f"{op_name(node)} fails on made-up values on the CPU ({reason})"
                    ) from error
                for source in node.all_input_nodes:
                    if self._last_reader[source] is node:
                        values.pop(source, None)
        return values[self._last]

    def _run(self, node: Node, read: Callable[[Node], Any]) -> Any:
        if _is_linear_layer(node):
            x, weight = read(first_input(node)), node.all_input_nodes[1]
            rows, columns = value(weight).shape
            down, up = _normal(weight.name, (columns + rows, _RANK)).split([columns, rows])
            return (x @ down) @ up.T * (columns * _RANK) ** -0.5 + sum(map(read, node.all_input_nodes[2:]))
        args, kwargs = map_aggregate(map_arg((node.args, node.kwargs), read), _on_cpu_in_float64)
        if node.target is ops.attend:
            visible = same_document(self._positions, None).tril()
            return F.scaled_dot_product_attention(*args[:3], visible, enable_gqa=True)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _input(self, node: Node, tokens: Tensor) -> Tensor:
        source, like = node.meta["input"], value(node)
        if source.kind is InputKind.CONSTANT:
            return _in_float64(self._step.constants[source.name].values)
        if source.kind is InputKind.FEED:
            rows = {"tokens": tokens, "positions": self._positions}
            return rows.get(source.name, torch.zeros(like.shape, dtype=like.dtype))
        is_parameter = self._step.state[source.name].is_parameter
        if self._fill is not None and not is_parameter:
            buffer = torch.empty(like.shape, dtype=like.dtype)
            self._fill(source.name, (0,) * buffer.dim(), buffer)
            return _in_float64(buffer)
        noise = _normal(source.name, like.shape)
        if not like.is_floating_point():
            return (noise > 0).to(like.dtype)
        if is_parameter and like.dim() > 1:
            return noise.mul_(like[0].numel() ** -0.5)
        return noise.sigmoid()  # a scale, a decay or a frequency: any formula takes a number between 0 and 1


def _is_linear_layer(node: Node) -> bool:
    if node.target is not torch.ops.aten.linear.default:
        return False
    weight = node.args[1]
    return isinstance(weight, Node) and state_name(weight) is not None and value(weight).dim() == 2


def _normal(name: str, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator).double()


def _in_float64(x: Any) -> Any:
    if isinstance(x, Tensor) and x.is_floating_point():
        # A NaN from made-up weights would reach every document, even through a mask of zeros.
        return x.double().masked_fill(x.isnan(), 0) if x.isnan().any() else x.double()
    return x


def _on_cpu_in_float64(argument: Any) -> Any:
    if isinstance(argument, torch.dtype) and argument.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(argument, torch.device) else argument
