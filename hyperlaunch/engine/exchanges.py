"""Collectives outside of a graph, on the run's own transport."""

from collections.abc import Sequence

from torch import Tensor

from hyperlaunch.config.collectives import Collective
from hyperlaunch.config.schema.pass_config import AXES
from hyperlaunch.distributed.world import World
from hyperlaunch.graph.ir.step import ModelLayout


class Exchanges:
    """Each waits for its result."""

    def __init__(self, layout: ModelLayout, world: World) -> None:
        self._mesh, self._transport = layout.target.mesh, world.transport

    def wide(self, axes: Sequence[str]) -> tuple[str, ...]:
        """Those of more than one rank."""
        return tuple(axis for axis in AXES if axis in axes and self._mesh.size([axis]) > 1)

    def connect(self, *collectives: Collective) -> None:
        self._transport.connect(self._mesh, [each for each in collectives if each.axes], [])

    def run(
        self, collective: Collective, tensors: Sequence[Tensor], donated: bool = True
    ) -> Sequence[Tensor]:
        if not collective.axes or not tensors:
            return tensors
        return self._transport.collective(self._mesh, collective, tensors, [donated] * len(tensors))(
            tensors
        )()
