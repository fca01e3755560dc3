"""Cut the collectives along `tp` that are still exposed into permutes, each beside a part of a matmul.

    y = all_gather(x) @ w              launch(permute(x, i)) for each i; y[rank - i] = wait(i) @ w
    y = reduce_scatter(x @ w)          launch(permute(x[rank + i] @ w, i)) for each i; y = the sum of all

The i-th permute goes i places round the ring at once, so no part waits for the one before it.
This is the decomposition of Wang et al. (2023, doi:10.1145/3567955.3567959).
"""

from collections.abc import Iterator
from operator import getitem
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.compat import CAST
from hyperlaunch.config.collectives import AllGather, Permute, ReduceScatter
from hyperlaunch.graph.analysis.cost import arithmetic_seconds, collective_seconds, exchange_seconds
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.analysis.timeline import wait_of
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, base, effect, first_input, remove_dead
from hyperlaunch.graph.ir.step import StepGraph, label, num_bytes, value
from hyperlaunch.passes.base import GraphPass

aten = torch.ops.aten
_LEAST_GAIN = 0.1  # of the collective's time


class _Pair(NamedTuple):
    launch: Node
    product: Node
    # The product's rows are [batch, ranks, tokens], and the collective's are [ranks, batch, tokens].
    batch_size: int


class RingMatmuls(GraphPass):
    name = "ring_matmuls"
    requires = ("launch_and_wait",)

    def run(self, step: StepGraph) -> str:
        if step.target.config.tp.rings is None and step.target.hardware.device != "cuda":
            return "CPUs cannot compute while they copy"
        launches = [node for node in step.nodes() if node.target is ops.launch and _is_along_tp(node)]
        order = {node: index for index, node in enumerate(step.nodes())}
        pairs, taken, size = [], set(), step.target.mesh.tp
        for launch in launches:
            is_gather = isinstance(launch.args[0], AllGather)
            pair = _product_after(launch, size, order) if is_gather else _product_before(launch, size)
            if pair and pair.product not in taken and (step.target.config.tp.rings or _pays(step, pair)):
                pairs.append(pair)
                taken.add(pair.product)
        for pair in pairs:
            if isinstance(pair.launch.args[0], AllGather):
                _Ring(step, pair).gather()
            else:
                _Ring(step, pair).reduce()
        for graph in step.graphs:
            remove_dead(graph)
        return f"{len(pairs)} of {len(launches)} collectives run as rings"


def _is_along_tp(launch: Node) -> bool:
    collective, inputs = ops.launched(launch)
    is_of_tokens = collective.axes == ("tp",) and not collective.of_state and len(inputs) == 1
    return is_of_tokens and isinstance(collective, AllGather | ReduceScatter) and bool(wait_of(launch).users)


def _result(launch: Node) -> Node:
    return next(iter(wait_of(launch).users))


def _product_after(launch: Node, size: int, order: dict[Node, int]) -> _Pair | None:
    """The matmul that reads the gathered rows, if nothing reads them earlier."""
    moved = {_result(launch), *_moved_from(_result(launch))}
    readers = [user for node in moved for user in node.users if user not in moved]
    product = min(readers, key=order.__getitem__, default=None)
    if product is None or product.target is not aten.mm.default:
        return None
    source, batch_size = _rows_of(first_input(product), value(first_input(product)).shape[1], size, True)
    is_whole = source is _result(launch) and product.args[1] not in moved
    return _Pair(launch, product, batch_size) if is_whole and batch_size else None


def _only_moves(node: Node) -> bool:
    return effect(node) is Effect.VIEW or node.target is aten.clone.default


def _product_before(launch: Node, size: int) -> _Pair | None:
    (x,) = ops.launched(launch)[1]
    chain, sources = trace_back([x], _only_moves)
    product = sources[0]
    if product.target is not aten.mm.default or any(len(node.users) > 1 for node in (*chain, product)):
        return None
    source, batch_size = _rows_of(x, value(product).shape[1], size, False)
    is_dense = value(first_input(product)).is_contiguous()
    return _Pair(launch, product, batch_size) if source is product and is_dense and batch_size else None


def _rows_of(x: Node, width: int, size: int, is_gather: bool) -> tuple[Node, int]:
    """The value that `x` shows all of, and the batch size by which the ranks' rows are interleaved, or 0."""
    if base(x).target is aten.clone.default and value(x).is_contiguous():
        copy = value(base(x))
        x = first_input(base(x)) if copy.is_contiguous() and copy.numel() == value(x).numel() else x
    whole, shown = value(base(x)), value(x)
    runs = _runs(shown)
    if shown.numel() != whole.numel() or not whole.is_contiguous() or whole.numel() % (size * width):
        return base(x), 0
    if len(runs) != 3:
        return base(x), int(runs == [(whole.numel(), 1)])
    (outer, _), (inner, _), (part, _) = runs
    is_swapped = runs == [(outer, part), (inner, outer * part), (part, 1)] and part % width == 0
    batch_size, num_ranks = (outer, inner) if is_gather else (inner, outer)
    return base(x), batch_size * (is_swapped and num_ranks == size)


def _runs(x: Tensor) -> list[tuple[int, int]]:
    """Its sizes and strides, with those dims merged that follow each other in memory."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(x.shape, x.stride(), strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    return runs


def _pays(step: StepGraph, pair: _Pair) -> bool:
    target, size = step.target, step.target.mesh.tp
    collective, inputs = ops.launched(pair.launch)
    whole_s = collective_seconds(collective, [value(inputs[0])], target)
    beside_s = sum(arithmetic_seconds(x, target) for x in _between(pair.launch, wait_of(pair.launch)))
    part_bytes = max(num_bytes(inputs[0]), num_bytes(pair.launch)) / size
    permute_s = exchange_seconds(Permute(("tp",)), part_bytes, target)
    part_s = arithmetic_seconds(pair.product, target) / size
    idle_s = size * max(1e-6 * target.hardware.op_us - part_s, 0)  # The host cannot start them any faster.
    exposed_s = max((size - 1) * (permute_s - part_s) - beside_s, 0) + idle_s
    return exposed_s < (1 - _LEAST_GAIN) * whole_s - beside_s


class _Ring:
    def __init__(self, step: StepGraph, pair: _Pair) -> None:
        self._step, (self._launch, self._product, self._batch_size) = step, pair
        self._group = ops.group(step.target.mesh, ["tp"])
        self._size, self._matrix = step.target.mesh.tp, pair.product.args[1]

    def gather(self) -> None:
        step, launch, product, size = self._step, self._launch, self._product, self._size
        (x,), whole = ops.launched(launch)[1], _result(launch)
        if not value(x).is_contiguous():
            x = step.insert(launch, aten.clone.default, x, memory_format=torch.contiguous_format)
        launches = [self._start(x, -shift, launch) for shift in range(1, size)]
        parts, total = [], None
        for shift in range(size):
            parts.append(self._finish(launches[shift - 1], product) if shift else x)
            rows = step.insert(
                product, aten.view.default, parts[-1], [self._batch_size, -1, len(value(self._matrix))]
            )
            total = step.insert(product, ops.put_product, total, rows, self._matrix, *self._group, shift)
        result = step.insert(product, aten.view.default, total, list(value(product).shape))
        # Whatever else reads the gathered rows now gets them after the matmul.
        movers = _moved_from(whole)
        whole.replace_all_uses_with(step.insert(product, ops.in_rank_order, parts, *self._group))
        for node in [node for node in _between(whole, product) if node in movers]:
            product.prepend(node)
        product.replace_all_uses_with(result)
        self._erase(product, whole, wait_of(launch), launch)

    def reduce(self) -> None:
        """The parts are summed in fp32."""
        step, launch, product, size = self._step, self._launch, self._product, self._size
        x, wait, result = first_input(product), wait_of(launch), _result(launch)
        x = step.insert(product, aten.view.default, x, [self._batch_size, size, -1, value(x).shape[1]])
        launches = []
        for shift in (*range(1, size), 0):
            part = step.insert(product, ops.product_for, x, self._matrix, *self._group, shift)
            launches += [self._start(part, shift, product)] if shift else []
        others = [self._finish(each, wait) for each in launches]
        total = step.insert(wait, CAST, part, dtype=torch.float32)
        for other in others:
            total = step.insert(wait, aten.add.Tensor, total, other)
        total = step.insert(wait, CAST, total, dtype=value(result).dtype)
        result.replace_all_uses_with(step.insert(wait, aten.view.default, total, list(value(result).shape)))
        self._erase(result, wait, launch)

    def _start(self, x: Node, shift: int, before: Node) -> Node:
        with before.graph.inserting_before(before):
            launch = before.graph.call_function(ops.launch, (Permute(("tp",), shift % self._size), [x]))  # type: ignore[arg-type]
        launch.meta.update(val=(self._step.fake(value(x).shape, value(x).dtype),), label=label(before))
        return launch

    def _finish(self, launch: Node, before: Node) -> Node:
        with before.graph.inserting_before(before):
            wait = before.graph.call_function(ops.wait, (launch,))
        wait.meta.update(val=value(launch), label=label(before))
        return self._step.insert(before, getitem, wait, 0)

    def _erase(self, *nodes: Node) -> None:
        for node in nodes:
            node.graph.erase_node(node)


def _between(node: Node, stop: Node) -> Iterator[Node]:
    while (node := node.next) is not stop:
        yield node


def _moved_from(node: Node) -> set[Node]:
    """Its views and copies, and theirs."""
    found = {user for user in node.users if _only_moves(user)}
    return found.union(*map(_moved_from, found))
