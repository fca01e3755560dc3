"""Replace each attention of a captured graph by `ops.attend`.

    sdpa(q, k, v, mask)                                       attend(q, k, v, description)
    dropout(softmax(cap(q @ k.T * scale) + mask)) @ v         attend(q, k, v, description)

Capture has written FlexAttention, and SDPA with dropout, in the second form. Attention whose scores or
weights are also used for something else stays as the model wrote it.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from hyperlaunch.graph.capture.attention.known_values import KnownValues
from hyperlaunch.graph.capture.attention.structure import Structure, Visible
from hyperlaunch.graph.capture.attention.terms import CASTS, FormulaWriter, Term, TermReader, keeps_scores
from hyperlaunch.graph.capture.attention.written_out import is_from_flex
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.effects import first_input, op_name, remove_dead
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.step import StepGraph, named_arguments, restore_order, value

aten = torch.ops.aten
_PRODUCTS = ("matmul", "bmm", "baddbmm")


def describe_attention(step: StepGraph) -> None:
    structure = Structure(KnownValues(step))
    for node in step.nodes():
        if node.target is aten.scaled_dot_product_attention.default:
            _replace_sdpa(step, structure, node)
        elif op_name(node) in ("softmax", "_safe_softmax") and (
            found := _written_out(node, step.target.batch.seq_len)
        ):
            _replace_written_out(step, structure, found)
    restore_order(step.graph)  # the log-sum-exps may have been read ahead of the output
    remove_dead(step.graph)


@dataclass
class _WrittenOut:
    product: Node  # of queries and keys
    scores: Node  # as softmax gets them, but for the sinks
    mixed: Node  # the product of weights and values
    sinks: Node | None = None
    kept: Node | None = None  # dropout's mask
    factor: float = 1.0  # dropout's scale
    own_readers: set[Node] = field(default_factory=set)  # those of `scores` that belong to softmax


def _replace_sdpa(step: StepGraph, structure: Structure, node: Node) -> None:
    call = named_arguments(node.target, node.args, node.kwargs)
    replacement = _Replacement(step, node, call["query"], call["key"], call["value"])
    reader = TermReader(step, node, replacement.shape, None)
    visible, score = Visible(causal=call["is_causal"]), None
    if call["attn_mask"] is not None:
        mask = reader.read(call["attn_mask"], value(node).shape[:-2])
        if mask.dtype == torch.bool:
            visible.add(structure.visible(mask))
        elif bias := structure.without_masks(mask, visible):
            score = Term(torch.float32, aten.add.Tensor, (reader.score, bias))
    scale = value(call["query"]).shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    replacement.attend(scale, visible, score)


def _replace_written_out(step: StepGraph, structure: Structure, found: _WrittenOut) -> None:
    query, keys = found.product.args[-2:]
    keys = _transposed(step, found.mixed, keys)
    replacement = _Replacement(step, found.mixed, query, keys, found.mixed.args[1])
    reader = TermReader(step, found.mixed, replacement.shape, found.product)
    score = reader.read(found.scores, value(found.scores).shape[:-2])
    sums = [user for user in found.scores.users if op_name(user) == "logsumexp" and _is_along_keys(user)]
    readers = {user for node in reader.passed for user in node.users}
    if found.scores not in reader.passed or readers - reader.passed - found.own_readers - set(sums):
        return
    if sums and found.sinks:
        return
    visible = Visible()
    score, scale = structure.scaled(structure.without_masks(score, visible) or score, reader.score)
    kept = reader.read(found.kept, value(found.kept).shape[:-2]) if found.kept else None
    sum_of_scores = replacement.attend(
        scale, visible, None if score is reader.score else score, kept, found.sinks, found.factor
    )
    for node in sums:
        replacement.give(sum_of_scores, node)


def _written_out(softmax: Node, length: int) -> _WrittenOut | None:
    if value(softmax).dim() < 3 or not _is_along_keys(softmax):
        return None
    scores, weights, sinks, own_readers = _without_sinks(softmax)
    product, sizes = _product_behind(scores), value(scores).shape[-2:]
    if product is None or 1 in sizes or not (sizes == (length, length) or is_from_flex(softmax)):
        return None
    found = _WrittenOut(product, scores, weights, sinks, own_readers=own_readers)
    while len(weights.users) == 1:
        (user,) = weights.users
        other: Any = next((x for x in user.args[:2] if x is not weights), None)
        if op_name(user) in ("matmul", "bmm") and user.args[0] is weights and value(other).dim() > 2:
            found.mixed = user
            counts = {value(x).shape[:-2].numel() for x in (product, scores, weights, user)}
            has_each_query = value(product.args[-2]).shape[:-2] == value(product).shape[:-2]
            return found if len(counts) == 1 and has_each_query else None
        if op_name(user) == "mul" and isinstance(other, float):
            found.factor *= other
        elif op_name(user) == "mul" and _is_mask_of(other, weights) and found.kept is None:
            found.kept = other
        elif not (op_name(user) in CASTS or keeps_scores(user)) or user.args[0] is not weights:
            return None
        weights = user
    return None


def _without_sinks(softmax: Node) -> tuple[Node, Node, Node | None, set[Node]]:
    """The scores, weights and sinks in `softmax(cat([scores, sinks]))[..., :-1]`, and the scores' readers."""
    joined = first_input(softmax)
    if op_name(joined) == "sub" and _is_highest(joined.args[1], first_input(joined)):
        joined = first_input(joined)  # softmax does not notice a shift
    parts: Any = joined.args[0] if op_name(joined) == "cat" else ()
    if len(parts) == 2 and op_name(parts[1]) == "expand" and len(softmax.users) == 1:
        (weights,), sinks = softmax.users, first_input(parts[1])
        shape = value(parts[0]).shape
        drops_last = op_name(weights) == "slice" and not weights.args[2] and value(weights).shape == shape
        if drops_last and value(sinks).shape == (1, shape[1], 1, 1) and len(shape) == 4:
            return parts[0], weights, sinks, {joined}
    return first_input(softmax), softmax, None, {softmax}


def _is_highest(node: Any, of: Node) -> bool:
    if isinstance(node, Node) and node.target is operator.getitem:
        node = first_input(node)
    is_max = isinstance(node, Node) and op_name(node) in ("max", "amax") and node.args[0] is of
    return is_max and _is_along_keys(node)


def _is_along_keys(node: Node) -> bool:
    dim = named_arguments(node.target, node.args, node.kwargs).get("dim")
    last = value(node.args[0]).dim() - 1
    return dim in (-1, last, [-1], [last])


def _is_mask_of(node: Any, weights: Node) -> bool:
    is_mask = isinstance(node, Node) and value(node).dtype == torch.bool
    return is_mask and value(node).shape == value(weights).shape


def _product_behind(scores: Node) -> Node | None:
    """The first product of queries and keys that `scores` are an elementwise function of."""
    pending, seen = [scores], set()
    while pending:
        node = pending.pop()
        if node in seen or getattr(value(node), "shape", ())[-2:] != value(scores).shape[-2:]:
            continue
        seen.add(node)
        if op_name(node) in _PRODUCTS and all(value(x).dim() > 2 for x in node.args[-2:]):
            return node
        is_elementwise = rule_of(node.target).sharding is Sharding.ELEMENTWISE or op_name(node) in CASTS
        if is_elementwise or keeps_scores(node) or op_name(node) == "expand":
            pending += reversed(node.all_input_nodes)
    return None


def _transposed(step: StepGraph, before: Node, keys: Any) -> Node:
    num_dims = value(keys).dim()
    if op_name(keys) == "transpose" and {dim % num_dims for dim in keys.args[1:]} == {
        num_dims - 2,
        num_dims - 1,
    }:
        return first_input(keys)
    return step.insert(before, aten.transpose.int, keys, -2, -1)


class _Replacement:
    """Builds the call of `attend` that takes the place of `output`."""

    def __init__(self, step: StepGraph, output: Node, query: Any, key: Any, values: Any) -> None:
        self._step, self._output = step, output
        leading, num_rows = value(query).shape[:-2], step.target.batch.micro_batch_size
        # With fewer dims, the heads have been merged into the batch, or there is one.
        batch = leading[0] if len(leading) > 1 else math.gcd(leading.numel(), num_rows)
        self.shape = (batch, leading.numel() // batch, value(query).shape[-2], value(key).shape[-2])
        key, values = (self._in_four_dims(x) for x in (key, values))
        grouped = _without_repeats(key), _without_repeats(values)
        if value(grouped[0]).shape[1] == value(grouped[1]).shape[1]:
            key, values = grouped
        elif value(key).shape[1] != value(values).shape[1]:
            key, values = (self._for_each_head(x) for x in (key, values))
        # Keys may be in fp32 for the sake of the scores, which every kernel keeps in fp32 anyway.
        dtype = value(values).dtype
        self._inputs = [self._cast(x, dtype) for x in (self._in_four_dims(query), key, values)]

    def attend(
        self,
        scale: float,
        visible: Visible,
        score: Term | None,
        kept: Term | None = None,
        sinks: Node | None = None,
        factor: float = 1.0,
    ) -> Node:
        """Returns the node of the log-sum-exps."""
        writer = FormulaWriter()
        has_window = visible.causal and visible.window < max(self.shape[2:])
        attention = Attention(
            length=self.shape[3],
            scale=scale,
            causal=visible.causal,
            window=int(visible.window) if has_window else None,
            chunk=visible.chunk if visible.causal else None,
            mask=writer.write(visible.rest),
            score=writer.write(score),
            kept=writer.write(kept),
            tables=tuple(writer.tables),
        )
        call = self._insert(ops.attend, *self._inputs, attention.name, writer.operands, sinks, None)
        result, sums = (self._insert(operator.getitem, call, index) for index in range(2))
        self.give(result if factor == 1 else self._insert(aten.mul.Tensor, result, factor), self._output)
        return sums

    def give(self, result: Node, replaced: Node) -> None:
        """Have the readers of `replaced` read `result`."""
        result = self._reshaped(self._cast(result, value(replaced).dtype), value(replaced).shape)
        replaced.replace_all_uses_with(result)

    def _in_four_dims(self, x: Node) -> Node:
        (batch, heads, *_), shape = self.shape, value(x).shape
        if len(shape) == 4 and shape[0] == batch and heads % shape[1] == 0:
            return x
        if shape[:-2].numel() != batch * heads:
            leading = [*value(self._output).shape[:-2]]
            if len(shape) > 2 and leading[-1] % shape[-3] == 0:  # the heads may be grouped
                x = self._insert(aten.repeat_interleave.self_int, x, leading[-1] // shape[-3], -3)
            x = self._insert(aten.expand.default, x, [*leading, *shape[-2:]])
        return self._reshaped(x, (batch, heads, *shape[-2:]))

    def _for_each_head(self, x: Node) -> Node:
        return self._insert(aten.repeat_interleave.self_int, x, self.shape[1] // value(x).shape[1], 1)

    def _reshaped(self, x: Node, shape: Any) -> Node:
        return x if value(x).shape == tuple(shape) else self._insert(aten.reshape.default, x, list(shape))

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if value(x).dtype == dtype else self._insert(aten.to.dtype, x, dtype)

    def _insert(self, op: Any, *args: Any) -> Node:
        return self._step.insert(self._output, op, *args)


def _without_repeats(keys: Node) -> Node:
    """The [batch, heads, sequence, width] tensor whose heads `keys` repeat, each for a group of queries."""
    shape, source = value(keys).shape, keys
    while op_name(source) in ("contiguous", "clone", "alias"):
        source = first_input(source)
    if source.target is aten.repeat_interleave.self_int and source.args[2:3] in ((1,), (-3,)):
        return first_input(source)
    if op_name(source) in ("reshape", "flatten") and op_name(repeated := first_input(source)) == "expand":
        single = first_input(repeated)
        grouped = value(single).shape
        if len(grouped) == 5 and (grouped[0], grouped[2], *grouped[3:]) == (shape[0], 1, *shape[2:]):
            while op_name(single) in ("slice", "unsqueeze") and value(single).dim() == 5:
                single = first_input(single)
            if value(single).shape == (shape[0], value(repeated).shape[1], *shape[2:]):
                return single
    return keys
