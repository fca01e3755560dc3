"""What a model does that its captured graph does not show, and that the user must hear of."""

import random
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import Node

from hyperlaunch.compat import tree_leaves
from hyperlaunch.graph.ir.effects import Effect, effect, op_name
from hyperlaunch.graph.ir.step import StepGraph, where
from hyperlaunch.graph.lowering.random_ops import Draw


@dataclass
class CaptureFindings:
    draws: list[Draw] = field(default_factory=list)
    layout_dependent: list[str] = field(default_factory=list)  # messages about random numbers
    ignored: list[str] = field(default_factory=list)  # messages about results
    summed: list[Node] = field(default_factory=list)  # the values of the objective's terms, as recorded


def ignored_losses(model_name: str, output: Any, used: Collection[str] = ()) -> list[str]:
    """Nothing says whether a loss that the model returns is a term to add, or its own cross entropy."""
    if isinstance(output, Tensor):
        return []
    if isinstance(output, tuple | list) and not hasattr(output, "logits"):
        places = [place for place, x in enumerate(output) if isinstance(x, Tensor) and not x.dim()]
        return [_ignored(model_name, f"a number as item {x}", str(x)) for x in places if str(x) not in used]
    names = output if isinstance(output, Mapping) else dir(output)
    likely = [str(name) for name in names if re.search("loss|aux|penalty", str(name), re.IGNORECASE)]
    losses = [
        name
        for name in likely
        if any(isinstance(x, Tensor) for x in tree_leaves(getattr(output, name, None)))
    ]
    return [_ignored(model_name, f".{name}", name) for name in losses if name not in used]


def _ignored(model_name: str, what: str, name: str) -> str:
    return (
        f"{model_name}.forward returns {what}, which is ignored: the objective reads only the logits. To "
        f"train on it too, give it a weight, as in +objective.aux_losses.{name}=0.01."
    )


@contextmanager
def watching_python_generators(model_name: str, findings: CaptureFindings) -> Iterator[None]:
    def states() -> Any:
        _, words, *rest = np.random.get_state()
        return random.getstate(), np.asarray(words).tobytes(), rest

    before = states()
    yield
    if states() != before:
        findings.layout_dependent.append(
            f"{model_name}.forward draws from Python's or numpy's generator. The step is captured once, so "
            "each rank keeps its first numbers for the whole run. Use torch.rand and torch.where."
        )


def generator_draws(step: StepGraph) -> list[str]:
    """Messages about the ops that still draw from torch's generator, once the passes have run."""
    messages = {
        f"{where(node).partition(' (in ')[0]}: {op_name(node)} draws from torch's generator here, so its "
        "numbers depend on the layout. Use dropout, torch.rand, torch.randn or torch.bernoulli, without "
        "generator= and outside any autograd.Function.": None
        for node in step.nodes()
        if effect(node) is Effect.RANDOM
    }
    return list(messages)
