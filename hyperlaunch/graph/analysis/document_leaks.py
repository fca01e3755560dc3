"""Run a packed forward graph on made-up weights, to see whether one document's tokens reach another's logits.

It runs on the CPU in float64, where a value that is masked, or cancelled exactly, leaves no trace. No large
weight is ever made: a layer's matrix is a product of two thin ones, and an embedding has only a few rows.

Only positions and constants may mask a value. A gate that depends on tokens or weights, such as a comparison
or a clamp, may be shut on these values and open in training, so the test run lets values through it.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.loss_terms import logits_of
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.effects import first_input, op_name
from hyperlaunch.graph.ir.folded import need_every_block
from hyperlaunch.graph.ir.op_table import Sharding, is_attention, is_pointwise, rule_of
from hyperlaunch.graph.ir.step import Input, InputKind, StepGraph, state_name, tensors, value
from hyperlaunch.graph.lowering.attention import banded
from hyperlaunch.graph.lowering.attention.ranges import Rows, visible_ranges

_TOLERANCE = 1e-9  # of the change in the documents whose tokens were replaced
_RANK = 8  # of the made-up matrices
_NUM_ROWS = 256  # of a made-up embedding
_MOST_IN_A_TENSOR = 2**24  # elements, which is 128 MiB
_MOST_IN_A_RUN = 2**27  # elements of all results, which take about a second
_SHORTEST = 72  # no power of two, since a rotation by a multiple of the length would change nothing

# The ops with which a model masks or cancels a value. The test run leaves them exact.
_MASKING = {"add", "sub", "rsub", "neg", "mul", "div", "exp", "where", "masked_fill"}
_MASKING |= {"_to_copy", "clone", "contiguous", "alias"}

aten = torch.ops.aten
ReadBuffer = Callable[[str, tuple[int, ...], Tensor], None]


class CannotPack(InputError):
    """The launcher turns packing off for this `reason`. A step that was asked for as packed is refused."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason} Or use data.pack=false.")
        self.reason = reason


class NotShown(Exception):
    """The graph did not run in a way that shows anything."""


def affordable_length(step: StepGraph) -> int:
    """The length of sequence at which a test run is cheap. That may be the step's own."""
    own = length = step.target.batch.seq_len
    sizes = [_num_elements(node) for node in _Trace(step).nodes]
    excess = max(sum(sizes) / _MOST_IN_A_RUN, max(sizes, default=0) / _MOST_IN_A_TENSOR)
    if excess > 1:
        length = _SHORTEST * max(int(own / excess / _SHORTEST), 1)
    return min(length, own)


def check_stands_for(short: StepGraph, step: StepGraph) -> None:
    """The graph for a shorter sequence must have the same ops, and none may reach far along the sequence."""
    short_nodes, nodes = _Trace(short).nodes, _Trace(step).nodes
    short_length, length = short.target.batch.seq_len, step.target.batch.seq_len
    too_large = f"the model is too large to run on more than {short_length} tokens"
    if [node.target for node in short_nodes] != [node.target for node in nodes]:
        raise NotShown(f"{too_large}, and it runs other ops on so few")
    for short_node, node in zip(short_nodes, nodes, strict=True):
        for short_size, size in zip(_sizes(short_node), _sizes(node), strict=False):
            # A pad or a slice shows its reach as the part of a size that does not grow with the length.
            growing = short_length * (size - short_size) / (length - short_length)
            if size != short_size and abs(short_size - growing) > growing / 4:
                raise NotShown(f"{too_large}, and {op_name(node)} reaches too far for so few")


def leaks(step: StepGraph, fill: ReadBuffer | None) -> bool:
    """`fill` gives the model's buffers, which may hold masks. Without it they are made up too."""
    need_every_block(step)  # Their buffers may differ.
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


class _Trace:
    """The calls that a test run makes, in order, and the nodes that each of them reads."""

    def __init__(self, step: StepGraph) -> None:
        if len(scored := logits_of(step.graph)) != 1:
            raise NotShown("it needs an objective that scores the logits of one model")
        self.logits = scored[0]
        self._weights = _weights(step)
        # The output layer, and a cap or a scale after it, mix no positions, and have the largest results.
        self.last = self.logits
        while self._keeps_positions(self.last):
            self.last = first_input(self.last)
        self.reads: dict[Node, list[Node]] = {}
        needed = {self.last}
        for node in reversed(step.graph.nodes):
            if node in needed and node.op == "call_function":
                self.reads[node] = [x for x in node.all_input_nodes if x is not self.matrix_of(node)]
                needed.update(self.reads[node])
        self.nodes = list(reversed(self.reads))

    def matrix_of(self, node: Node) -> Node | None:
        """The matrix of weights that the node multiplies by or looks rows up in."""
        place = _PLACE_OF_MATRIX.get(node.target)
        matrix: Any = None if place is None else node.args[place]
        is_read_once = node.args.count(matrix) == 1
        return matrix if matrix in self._weights and value(matrix).dim() == 2 and is_read_once else None

    def _keeps_positions(self, node: Node) -> bool:
        if node.target is aten.linear.default:
            return self.matrix_of(node) is not None and self._weights.issuperset(node.all_input_nodes[1:])
        is_unary = len(node.all_input_nodes) == 1 and node.args[0] is node.all_input_nodes[0]
        return is_unary and (is_pointwise(node) or op_name(node) == "to")


_PLACE_OF_MATRIX: dict[Any, int] = {
    aten.embedding.default: 0,
    aten.linear.default: 1,
    aten.matmul.default: 1,
    aten.mm.default: 1,
    aten.addmm.default: 2,
}


def _weights(step: StepGraph) -> set[Node]:
    """The parameters, and their transposes and casts."""
    weights = set()
    for node in step.graph.nodes:
        name = state_name(node)
        is_rearranged = rule_of(node.target).sharding in (Sharding.TRANSPOSE, Sharding.KEEP_DIMS)
        if (name and step.state[name].is_parameter) or (is_rearranged and node.args[0] in weights):
            weights.add(node)
    return weights


def _varying(step: StepGraph) -> set[Node]:
    """The values that depend on the tokens or the parameters."""
    varying = _weights(step)
    for node in step.graph.nodes:
        is_tokens = node.meta.get("input") == Input(InputKind.FEED, "tokens")
        takes_only_a_shape = op_name(node).endswith("_like") or rule_of(node.target).sharding is Sharding.NEW
        sources = node.all_input_nodes[:1] if op_name(node) in ("to", "type_as") else node.all_input_nodes
        if is_tokens or (not takes_only_a_shape and not varying.isdisjoint(sources)):
            varying.add(node)
    return varying


def _opened(node: Node, result: Any, varying: list[Any]) -> Any:
    """The result of an op, changed so that it moves with each of its `varying` operands."""
    name = op_name(node)
    if name in ("any", "all"):
        count = varying[0].sum(*node.args[1:], **node.kwargs)
        return result ^ (count % 2 == 1)
    is_elementwise = rule_of(node.target).sharding is Sharding.ELEMENTWISE
    if not is_elementwise or name in _MASKING or not isinstance(result, Tensor) or result.is_complex():
        return result
    for x in varying:
        if x.dtype == torch.bool or x.is_complex():
            continue
        finite = x.double().nan_to_num(0.0, 0.0, 0.0)
        if result.dtype == torch.bool:
            result = result ^ ((1000 * finite + 1).sin() > 0)
        elif result.is_floating_point():
            result = result + 0.1 * finite.sin().square()
    return result


def _sizes(node: Node) -> list[int]:
    return [size for x in tensors(value(node)) for size in x.shape]


def _num_elements(node: Node) -> int:
    """Those of its results, or of an attention's scores."""
    if is_attention(node):
        query, key = map(value, node.args[:2])
        return max(query.numel(), math.prod(query.shape[:-1]) * key.shape[-2])
    return sum(x.numel() for x in tensors(value(node)))


class _Forward:
    def __init__(self, step: StepGraph, fill: ReadBuffer | None, positions: Tensor) -> None:
        self._step, self._fill, self._positions = step, fill, positions
        self._trace = trace = _Trace(step)
        self.vocab_size = min(value(trace.logits).shape[-1], _NUM_ROWS)
        self._varying = _varying(step)
        self._last_reader = {source: node for node in trace.nodes for source in trace.reads[node]}
        for node in trace.nodes:
            if max(map(_num_elements, (node, *trace.reads[node]))) > _MOST_IN_A_TENSOR:
                raise NotShown(f"{op_name(node)} works on a tensor that is too large to make up")

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        values: dict[Node, Any] = {}

        def read(node: Node) -> Any:
            return self._input(node, tokens) if node.op == "placeholder" else values[node]

        with torch.random.fork_rng(devices=[]):
            for node in self._trace.nodes:
                try:
                    values[node] = map_aggregate(self._run(node, read), _in_float64)
                except Exception as error:
                    reason = str(error).strip().partition("\n")[0].rstrip(".")
                    raise NotShown(
                        f"{op_name(node)} fails on made-up values on the CPU ({reason})"
                    ) from error
                for source in self._trace.reads[node]:
                    if self._last_reader[source] is node:
                        values.pop(source, None)
        return read(self._trace.last)

    def _run(self, node: Node, read: Callable[[Node], Any]) -> Any:
        if (matrix := self._trace.matrix_of(node)) is not None:
            return _with_made_up_matrix(node, matrix, read)
        call: Any = map_aggregate(map_arg((node.args, node.kwargs), read), _on_cpu_in_float64)
        args, kwargs = call
        if node.target is ops.attend:
            return _attend(*args)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        varying = [read(x) for x in node.all_input_nodes if x in self._varying]
        return _opened(node, result, varying) if varying else result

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


def _attend(q: Tensor, k: Tensor, v: Tensor, name: str, operands: Any, sinks: Any, positions: Any) -> Any:
    """Sinks only scale a query's output, so they are left out."""
    attention = Attention.named(name)
    rows = (Rows(torch.tensor([0, x.shape[2], 0, 0]), x.shape[2]) for x in (q, k))
    ranges = visible_ranges(attention, positions, *rows)
    query, key, values = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    output, sums = banded.forward(query, key, values, ranges, attention, operands)
    return output.transpose(1, 2), sums


def _with_made_up_matrix(node: Node, matrix: Node, read: Callable[[Node], Any]) -> Tensor:
    operands = [read(x) for x in node.args if isinstance(x, Node) and x is not matrix]
    width = value(node).shape[-1]
    if node.target is aten.embedding.default:
        return _normal(matrix.name, (_NUM_ROWS, width))[operands[0] % _NUM_ROWS] * width**-0.5
    x, *bias = reversed(operands) if node.target is aten.addmm.default else operands
    down, up = _normal(matrix.name, (x.shape[-1] + width, _RANK)).split([x.shape[-1], width])
    result = (x @ down) @ (up.T * (x.shape[-1] * _RANK) ** -0.5)
    return result + bias[0] if bias else result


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
