"""Capture runs without autograd. This answers for it, and refuses what no graph could record."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperlaunch.compat import is_in_autograd_function
from hyperlaunch.errors import CannotCapture
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.source import is_the_models, running_line
from hyperlaunch.graph.ir.step import state_name


class AutogradGuard(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.requires_grad.__get__ and is_the_models(sys._getframe(1).f_code.co_filename):  # type: ignore[attr-defined]
            return self._learns(args[0])
        if func in (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook):
            raise CannotCapture(
                f"{running_line()}: a gradient hook can't be captured. Use an autograd.Function."
            )
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise CannotCapture(
                f"{running_line()}: assigning to .data can't be captured. Use x + (new - x).detach()."
            )
        return func(*args, **kwargs or {})

    def _learns(self, x: Tensor) -> bool:
        state = self._recorder.step.state
        if is_in_autograd_function():
            return x.requires_grad
        pending, seen = [self._recorder.node(x)] if x.is_floating_point() else [], set()
        while pending:
            node = pending.pop()
            if (name := state_name(node)) and state[name].trainable:
                return True
            if node not in seen and node.target is not torch.ops.aten.detach.default:
                seen.add(node)
                pending += node.all_input_nodes
        return False
