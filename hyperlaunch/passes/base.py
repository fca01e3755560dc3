"""What a pass is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from hyperlaunch.graph.ir.step import StepGraph


class GraphPass(ABC):
    """One rewrite of the training step."""

    name: str
    requires: tuple[str, ...] = ()  # passes that must have run before this one

    @abstractmethod
    def run(self, step: StepGraph) -> str | None:
        """Edit the step's graphs in place. What this returns is logged as the pass's effect."""


@dataclass(frozen=True)
class PassReport:
    name: str
    seconds: float
    effect: str
    num_nodes: int = 0  # after the pass
