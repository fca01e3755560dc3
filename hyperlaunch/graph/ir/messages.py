"""What one pipeline stage sends to another."""

from dataclasses import dataclass

from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.ir.step import Phase


@dataclass(frozen=True)
class Message:
    """Activations going forward, or their gradients going backward, from one stage to another."""

    direction: Phase
    source: int
    destination: int

    def ranks(self, mesh: Mesh, rank: int) -> tuple[int, int]:
        """The sender and the receiver in the pipeline that `rank` belongs to."""
        column = mesh.members(rank, ["pp"])
        return column[self.source], column[self.destination]

    def __repr__(self) -> str:
        return f"{self.direction}[stage {self.source} to {self.destination}]"
