"""Communication as the graph knows it: what is exchanged, among whom, and never how."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hyperlaunch.config.schema.layout import Mesh


@dataclass(frozen=True)
class Collective:
    """An exchange of a list of tensors. Gathers join them on dim 0, and scatters split them there."""

    kind: str
    axes: tuple[str, ...]
    op: str = "sum"
    shift: int = 0  # a permute sends to the member this many places on, around the ring
    dtype: torch.dtype | None = None  # a gather casts to this before it sends
    stages: tuple[int, ...] = ()  # along pp, only these take part
    of_state: bool = False  # moves parameters or their gradients

    @property
    def axis(self) -> str:
        """Its name in reports and budgets. For parameters, the ranks along cp are more data ranks."""
        named = [axis for axis in self.axes if axis != "cp" or not self.of_state]
        return "+".join(named) or ("replica" if self.kind == "all_reduce" else "fsdp")

    def members(self, mesh: Mesh, rank: int) -> tuple[int, ...]:
        ranks = mesh.members(rank, self.axes)
        return tuple(r for r in ranks if mesh.index(r, ["pp"]) in self.stages) if self.stages else ranks

    @property
    def lane(self) -> tuple[object, ...]:
        """Collectives of one lane share a communicator. Gathers have their own, to overlap reductions."""
        return (self.axes, self.stages, self.kind == "all_gather")

    def num_bytes(self, mesh: Mesh, inputs: Sequence[Tensor]) -> int:
        """The size of the whole tensors: a gather's outputs, and the inputs of the other kinds."""
        total = sum(x.numel() * (self.dtype or x.dtype).itemsize for x in inputs)
        return total * mesh.size(self.axes) if self.kind == "all_gather" else total

    def __repr__(self) -> str:
        detail = {"all_reduce": f", {self.op}", "permute": f", {self.shift:+}"}.get(self.kind, "")
        return f"{self.kind}[{'+'.join(self.axes)}{detail}]"


@dataclass(frozen=True)
class Message:
    """Activations going forward, or their gradients going backward, from one stage to another."""

    direction: str
    source: int
    destination: int

    def ranks(self, mesh: Mesh, rank: int) -> tuple[int, int]:
        """The sender and the receiver in the pipeline that `rank` belongs to."""
        column = mesh.members(rank, ["pp"])
        return column[self.source], column[self.destination]

    def __repr__(self) -> str:
        return f"{self.direction}[stage {self.source} to {self.destination}]"
