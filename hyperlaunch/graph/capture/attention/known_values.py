"""The values of the small nodes that depend on no input, such as `arange(T) + 1`."""

from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.step import InputKind, StepGraph, tensors, value

_MOST_ELEMENTS = 2**25


class KnownValues:
    def __init__(self, step: StepGraph) -> None:
        self._step = step
        self._values: dict[Node, Any] = {}
        self._is_known: dict[Node, bool] = {}
        for node in step.graph.nodes:  # in order, so that no later question has to go far back
            self._knows(node)

    def __call__(self, node: Node) -> Any:
        """A real tensor on the CPU, or None."""
        if not self._knows(node):
            return None
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def _knows(self, node: Node) -> bool:
        if node not in self._is_known:
            if node.op == "placeholder":
                is_fixed = node.meta["input"].kind is InputKind.CONSTANT
            else:
                is_fixed = effect(node) in (Effect.PURE, Effect.VIEW)
            is_small = all(x.numel() <= _MOST_ELEMENTS for x in tensors(value(node)))
            self._is_known[node] = is_fixed and is_small and all(map(self._knows, _read_by(node)))
        return self._is_known[node]

    def _compute(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._step.constants[node.meta["input"].name].values

        def read(source: Node) -> Any:
            return self(source) if source in _read_by(node) else torch.empty((), dtype=value(source).dtype)

        call: Any = map_aggregate(map_arg((node.args, node.kwargs), read), _on_cpu)
        return node.target(*call[0], **call[1])  # type: ignore[operator]


def _read_by(node: Node) -> list[Node]:
    """`x.new_ones(n)` takes only the type of x."""
    return [] if rule_of(node.target).sharding is Sharding.NEW else node.all_input_nodes


def _on_cpu(argument: Any) -> Any:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument
