"""Drop the nodes without effect whose results nothing reads."""

from hyperlaunch.graph.ir.effects import remove_dead
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.passes.base import GraphPass


class DeadCodeElimination(GraphPass):
    name = "dce"

    def run(self, step: StepGraph) -> str:
        return f"{sum(map(remove_dead, step.graphs))} nodes dropped"
