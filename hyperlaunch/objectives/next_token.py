"""Predict each next token."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.samples import TOKEN_TYPES
from hyperlaunch.errors import InputError
from hyperlaunch.nn.logits import logits_in
from hyperlaunch.objectives.pictures import pictures_of
from hyperlaunch.objectives.scores import token_scores
from hyperlaunch.objectives.terms import Batch, CrossEntropy, Objective, Term


def positions_keyword(model: nn.Module) -> str | None:
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("positions", "position_ids") if name in accepted), None)


def run_model(model: nn.Module, batch: Batch) -> tuple[Tensor, Any]:
    """The logits, and all that the model returns. The batch has `targets` only if the model needs them."""
    keywords: dict[str, Any] = {name: batch[name] for name in ("targets", TOKEN_TYPES) if name in batch}
    if "positions" in batch and (keyword := positions_keyword(model)):
        keywords[keyword] = batch["positions"]
    if pictures := pictures_of(batch):
        keywords["pictures"] = pictures
    output = model(batch["tokens"], **keywords)
    return logits_in(model, output, batch["tokens"].shape), output


def auxiliary_terms(config: ObjectiveConfig, model: nn.Module, output: Any) -> dict[str, Term]:
    terms = {}
    for name, weight in config.aux_losses.items():
        if weight is None:
            continue
        if name.isdigit():
            values = (
                output[int(name)] if isinstance(output, tuple | list) and int(name) < len(output) else None
            )
        else:
            values = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if not isinstance(values, Tensor):
            raise InputError(
                f"objective.aux_losses names {name}, and {type(model).__name__}.forward returns no such "
                "tensor. Name an attribute or a key of its result, or a place in its tuple."
            )
        terms[f"aux_{name}"] = Term(values, weight=weight)
    return terms


def next_token(config: ObjectiveConfig, model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The z-loss is PaLM's (arXiv:2204.02311), and label smoothing is from arXiv:1512.00567."""
    logits, output = run_model(model, batch)
    terms: dict[str, Any] = {}
    if config.z_loss or config.label_smoothing:
        kinds = ["logprob", "normalizer", "mean_logprob"]
        logprob, normalizer, mean_logprob = token_scores(logits, batch["labels"], kinds)
        terms["cross_entropy"] = Term(-logprob, "labels", 1 - config.label_smoothing)
        if config.label_smoothing:
            terms["label_smoothing"] = Term(-mean_logprob, "labels", config.label_smoothing)
        if config.z_loss:
            terms["z_loss"] = Term(normalizer.square(), "labels", config.z_loss)
    else:
        terms["cross_entropy"] = CrossEntropy(logits, batch["labels"])
    return terms | auxiliary_terms(config, model, output)


NEXT_TOKEN = Objective(partial(next_token, ObjectiveConfig()), is_plain=True)
