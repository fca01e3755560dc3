"""Find out by a trial how the model gives its logits, and refuse one whose own loss would be dropped."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.returned_losses import dropped_loss, labels_keyword, losses_in
from hyperlaunch.nn.logits import NoLogits, call_for_logits, logits_in
from hyperlaunch.objectives.balance import ROUTER_LOSS, weight_in_config
from hyperlaunch.objectives.next_token import run_model
from hyperlaunch.objectives.terms import Batch, Objective


def needs_targets(model: nn.Module, objective: Objective, batch: Batch) -> bool:
    """Whether the model gives its logits only if it gets `targets`. It runs the model on `batch`."""
    labels = batch["labels"].clamp(min=0)
    named = set(objective.reads)
    if weight_in_config(model) is not None:
        named.add(ROUTER_LOSS)

    def attempt(with_targets: bool) -> bool:
        targets = {"targets": labels} if with_targets else {}
        logits, output = run_model(model, {"tokens": batch["tokens"], **targets})
        _refuse_dropped_losses(output, logits, labels, named)
        if not with_targets and not named and (keyword := labels_keyword(model)):
            output = model(batch["tokens"], **{keyword: labels})
            with suppress(NoLogits):  # With labels, a model may return its loss alone.
                _refuse_dropped_losses(output, logits_in(model, output, labels.shape), labels, named)
        return with_targets

    return call_for_logits(model, attempt)


def _refuse_dropped_losses(output: Any, logits: Tensor, labels: Tensor, named: set[str]) -> None:
    """The model's own cross entropy may be left out, whether or not it shifts the labels itself."""
    pairs = (logits, labels), (logits[:, :-1], labels[:, 1:])
    entropies = [F.cross_entropy(x.flatten(0, 1).float(), y.flatten()) for x, y in pairs]
    for name, loss in losses_in(output):
        is_entropy = any(torch.isclose(loss.float().mean(), each, rtol=1e-5) for each in entropies)
        if name not in named and loss.requires_grad and not is_entropy:
            raise InputError(f"In the model's forward, {dropped_loss(name, has_experts=False)}")
