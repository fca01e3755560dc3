"""Whether an `autograd.Function` of the model treats each element alone, as an activation does."""

from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from hyperlaunch.compat import FakeTensorMode, OpOverload, TorchDispatchMode, tree_map_only
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.step import tensors, value


def is_elementwise_function(node: Node) -> bool:
    """Forward and backward run only elementwise ops, and the same ones on tensors of another size."""
    result, is_op = value(node), isinstance(node.target, OpOverload) or node.target is getitem
    if node.op != "call_function" or is_op or not isinstance(result, Tensor):
        return False
    if any(x.shape != result.shape for x in tensors(map_arg((node.args, node.kwargs), value))):
        return False
    try:
        calls = _calls(node, 0)
        are_same = calls == _calls(node, 1)
    except Exception:  # It is the user's code, and may need values or the very sizes that it was given.
        return False
    return are_same and all(rule_of(op).sharding is Sharding.ELEMENTWISE for op, _ in calls)


def _calls(node: Node, added_size: int) -> list[tuple[Any, str]]:
    def make(source: Node) -> Tensor:
        like = value(source)
        shape = [size + added_size for size in like.shape]
        return torch.empty(shape, dtype=like.dtype, requires_grad=like.is_floating_point())

    function: Any = node.target
    with torch.enable_grad(), FakeTensorMode():
        args, kwargs = map_arg((node.args, node.kwargs), make)
        gradient = make(node)
        with _Log() as log:
            result = function(*args, **kwargs)
            if result.requires_grad:
                learning = [x for x in tensors((args, kwargs)) if x.requires_grad]
                torch.autograd.grad(result, learning, gradient, allow_unused=True)
    return log.calls


class _Log(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, str]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "prim":
            self.calls.append((func, repr(tree_map_only(Tensor, lambda x: x.dtype, (args, kwargs)))))
        return func(*args, **kwargs or {})
