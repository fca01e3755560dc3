"""What runs the graph's abstract collectives."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from hyperlaunch.config.collectives import Collective
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.ir.messages import Message

Wait = Callable[[], Sequence[Tensor]]
Launch = Callable[..., Wait]  # takes the tensors, and the table of a ragged collective


class Transport(Protocol):
    """Each operation is prepared once, and gives a function that starts it and returns its wait."""

    def connect(
        self,
        mesh: Mesh,
        collectives: Sequence[Collective],
        messages: Sequence[Message],
        symmetric_memory: bool = False,
    ) -> None:
        """Make ready for these operations. Every rank passes those of all ranks, in one order."""

    def collective(
        self, mesh: Mesh, collective: Collective, likes: Sequence[Tensor], donated: Sequence[bool]
    ) -> Launch:
        """`likes` have the inputs' shapes and types. A donated input may be overwritten."""

    def sender(
        self, mesh: Mesh, message: Message, likes: Sequence[Tensor]
    ) -> Callable[[Sequence[Tensor]], None]: ...

    def receiver(self, mesh: Mesh, message: Message, likes: Sequence[Tensor]) -> Callable[[], Wait]: ...

    def close(self) -> None: ...
