"""Write out the composite ops that have no sharding rule, since their parts may have one."""

from typing import Any

import torch

from hyperlaunch.compat import OpOverload, is_composite
from hyperlaunch.graph.capture.mutations import remove_mutations
from hyperlaunch.graph.ir.op_table import rule_of
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import StepGraph


class _Decomposer(Recorder):
    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.__name__.partition(".")[0]
        with self:
            if name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
                return args[0].reshape(args[1])
            if isinstance(func, OpOverload) and _needs_decomposing(func):
                return func.decompose(*args, **kwargs)
        return super().handle(func, args, kwargs)


def _needs_decomposing(op: OpOverload) -> bool:
    return rule_of(op).sharding is None and is_composite(op)


def decomposed(step: StepGraph) -> torch.fx.Graph:
    """Replace the step's graph by one without such ops, and return that."""
    graph = step.graph
    if any(isinstance(node.target, OpOverload) and _needs_decomposing(node.target) for node in graph.nodes):
        recorder = _Decomposer(step)
        with recorder.recording():
            recorder.replay(graph, recorder.run)
        remove_mutations(step)
    return step.graph
