"""A step in which a few blocks stand for all that are alike. `passes/folding` makes it, and undoes that."""

from dataclasses import dataclass, field

from torch.fx import Node

from hyperlaunch.graph.ir.step import StepGraph, label


class NeedsEveryBlock(Exception):
    """The passes start again, on the whole step."""


@dataclass
class FoldedStep(StepGraph):
    stands_for: dict[int, int] = field(default_factory=dict)  # a unit -> how many it stands for, with itself


def num_alike(step: StepGraph, node: Node) -> int:
    """For a pass that counts something of the whole model."""
    return step.stands_for.get(label(node).unit, 1) if isinstance(step, FoldedStep) else 1


def need_every_block(step: StepGraph) -> None:
    """For a pass whose result depends on more than the blocks' ops and shapes."""
    if isinstance(step, FoldedStep):
        raise NeedsEveryBlock
