"""Small graphs built by hand."""

import torch
from torch.fx import Graph

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape, Mesh
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.graph.ir.step import (
    CompileSpec,
    Input,
    InputKind,
    Label,
    Split,
    StateSpec,
    StepGraph,
    add_input,
)


class Builder:
    def __init__(self, keys=None, **mesh):
        mesh = Mesh(**mesh)
        batch = BatchShape(mesh.num_data_ranks, 1, 4)
        target = CompileSpec(
            PassConfig(**keys or {}), mesh, batch, Hardware(), torch.float32, torch.device("cpu")
        )
        self.graph = Graph()
        self.graph.output(()).meta.update(val=None, label=Label())
        self.step = StepGraph(target, [self.graph])
        self.label = Label()

    def state(self, name, shape=(4, 4), differs=()):
        """An input that is replicated, but along the axes `differs`."""
        whole = (shape[0] * self.step.target.mesh.size(differs), *shape[1:])
        self.step.state[name] = StateSpec(whole, torch.float32, True, splits=(Split(0, tuple(differs)),))
        return add_input(self.graph, Input(InputKind.STATE, name), self.step.fake(shape, torch.float32))

    def __call__(self, op, *args, **kwargs):
        return self.step.insert(self.graph.output_node(), op, *args, at=self.label, **kwargs)

    def calls(self):
        return [node.target for node in self.graph.nodes if node.op == "call_function"]
