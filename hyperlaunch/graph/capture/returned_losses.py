"""Refuse a model that returns a loss which the objective would not train on.

The objective computes the cross entropy itself, over the counted tokens of the global batch. So the model's
own cross entropy can be left out, and so can a number without a gradient. Any other loss is part of what
the user means to minimize, and only the user knows its weight.
"""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from hyperlaunch.compat import FakeTensor, tree_leaves
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.dataflow import with_gradient
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, op_name
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import named_arguments, value, where

_COPIES = ("to", "_to_copy", "type_as", "clone")
_SOFTMAXES = ("cross_entropy_loss", "log_softmax")
_AFTER_SOFTMAX = ("mean", "sum", "neg", "gather", "index", "nll_loss", "nll_loss_nd")
_MASKING = ("mul", "div", "where", "masked_fill")


def labels_keyword(model: nn.Module) -> str | None:
    """The optional argument without which a model may keep its loss to itself."""
    accepted = inspect.signature(model.forward).parameters
    names = (name for name in ("targets", "labels", "target", "y") if name in accepted)
    return next((name for name in names if accepted[name].default is not inspect.Parameter.empty), None)


def refuse_dropped_losses(
    recorder: Recorder, output: Any, logits: Tensor | None, named: Collection[str]
) -> None:
    """`output` is the model's. `named` are those of its items that the run has a use for, or leaves out."""
    losses = [(name, recorder.node(x)) for name, x in losses_in(output) if isinstance(x, FakeTensor)]
    if all(name in named for name, _ in losses):
        return
    given = [recorder.node(x) for name, item in _items(output) if name in named for x in _tensors(item)]
    coverage = _Coverage(
        with_gradient(recorder.step, recorder.graph.nodes),
        None if logits is None else _origin(recorder.node(logits)),
        set(map(_origin, given)),
    )
    for name, node in losses:
        if not coverage.covers(node):
            raise InputError(f"{where(node)}: {dropped_loss(name, bool(recorder.step.loads))}")


def dropped_loss(name: str, has_experts: bool) -> str:
    """The message for an item of the model's result that the run would not train on."""
    what = f"item {name} of the model's result" if name.isdigit() else f"the model's {name}"
    balance = " moe.aux_loss_weight balances routed experts." if has_experts else ""
    return (
        f"{what} is a loss other than the cross entropy of its logits, and the run would not train on it. "
        "Return each further term by itself, with a value for each row, and give its weight, as in "
        f"+objective.aux_losses.{name}=0.01. Or write your own objective.{balance} To train without this "
        f"loss, add +objective.aux_losses.{name}=null."
    )


def _items(output: Any) -> list[tuple[str, Any]]:
    """By the names that `objective.aux_losses` takes."""
    if isinstance(output, Tensor):
        return [("loss", output)]
    if isinstance(output, Mapping):
        return [(str(name), item) for name, item in output.items()]
    if isinstance(output, tuple | list) and not hasattr(output, "logits"):
        return [(str(place), item) for place, item in enumerate(output)]
    return [(name, getattr(output, name, None)) for name in dir(output) if not name.startswith("_")]


def _tensors(item: Any) -> list[Tensor]:
    """Those of the graph: one that the model holds from before has no gradient."""
    return [x for x in tree_leaves(item) if isinstance(x, FakeTensor)]


def losses_in(output: Any) -> Iterator[tuple[str, Tensor]]:
    """Single numbers, a number for each row, and one for each token if the name says that it is a loss."""
    for name, item in _items(output):
        most_dims = 2 if re.search("loss|aux|penalty", name, re.IGNORECASE) else 1
        yield from ((name, x) for x in tree_leaves(item) if isinstance(x, Tensor) and x.dim() <= most_dims)


def _origin(node: Node) -> Node:
    """What `node` is a view or a copy of."""
    while effect(node) is Effect.VIEW or op_name(node) in _COPIES:
        node = first_input(node)
    return node


def _is_mask(node: Node) -> bool:
    """A mask, or the count of what it keeps."""
    while op_name(node := _origin(node)) in ("sum", "clamp", "clamp_min"):
        node = first_input(node)
    return value(node).dtype == torch.bool


class _Coverage:
    """Whether the objective gives the gradient that a loss would. Not every model returns `logits`."""

    def __init__(self, learning: set[Node], logits: Node | None, named: set[Node]) -> None:
        self._learning, self._logits, self._named = learning, logits, named

    def covers(self, node: Node) -> bool:
        if node not in self._learning or self._is_named(node) or self._is_cross_entropy(node):
            return True
        node = _origin(node)
        name = op_name(node).removesuffix("_")
        if name == "add":
            return all(map(self.covers, node.all_input_nodes))
        if name != "mul" or not isinstance(factor := node.args[1], int | float):
            return False
        return factor == 0 or (factor == 1 and self.covers(first_input(node)))

    def _is_named(self, node: Node) -> bool:
        """Or a multiple of its mean: the run has the user's own weight for it."""
        while (node := _origin(node)) not in self._named:
            if op_name(node) not in ("mul", "mean") or len(node.all_input_nodes) > 1:
                return False
            node = first_input(node)
        return True

    def _is_cross_entropy(self, node: Node) -> bool:
        while op_name(node := _origin(node)) not in _SOFTMAXES:
            learned = [x for x in node.all_input_nodes if x in self._learning]
            others = [x for x in node.all_input_nodes if x not in learned]
            is_masked = op_name(node) in _MASKING and bool(others) and _is_mask(others[0])
            if len(learned) != 1 or not (is_masked or op_name(node) in _AFTER_SOFTMAX) or _is_weighted(node):
                return False
            node = learned[0]
        return not _is_weighted(node) and self._logits in (None, _origin(first_input(node)))


def _is_weighted(node: Node) -> bool:
    call = named_arguments(node.target, node.args, node.kwargs)
    return call.get("weight") is not None or bool(call.get("label_smoothing"))
