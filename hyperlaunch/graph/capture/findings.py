"""What a model does that its captured graph does not show, and that the user must hear of."""

from dataclasses import dataclass, field

from torch.fx import Node

from hyperlaunch.graph.ir.effects import Effect, effect, op_name
from hyperlaunch.graph.ir.step import StepGraph, where
from hyperlaunch.graph.lowering.random_ops import Draw


@dataclass
class CaptureFindings:
    draws: list[Draw] = field(default_factory=list)
    layout_dependent: list[str] = field(default_factory=list)  # messages about random numbers
    ignored: list[str] = field(default_factory=list)  # messages about what the step leaves out or adds
    summed: list[Node] = field(default_factory=list)  # the values of the objective's terms, as recorded
    with_targets: bool = False  # the model gives its logits only if it gets them


def generator_draws(step: StepGraph) -> list[str]:
    """Messages about the ops that still draw from torch's generator, once the passes have run."""
    messages = {
        f"{where(node).partition(' (in ')[0]}: {op_name(node)} draws from torch's generator here, so its "
        "numbers depend on the layout. Use dropout, torch.rand, torch.randn or torch.bernoulli, outside "
        "any autograd.Function.": None
        for node in step.nodes()
        if effect(node) is Effect.RANDOM
    }
    return list(messages)
