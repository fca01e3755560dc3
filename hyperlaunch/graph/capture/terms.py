"""Record the terms that an objective returns: each as a sum over the rows that are samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import TermSpec, value, where
from hyperlaunch.objectives.terms import IS_SAMPLE, CrossEntropy, PerRow, Term

aten = torch.ops.aten
# A term is a field of a row of metrics, and with eval_ ahead of it of an evaluation's.
_TAKEN = {"step", "epoch", "grad_norm", "lr", "tokens_per_s", "step_s", "peak_memory_bytes", "mfu"}
_TAKEN |= {"counted_tokens", "loss_scale", "tokens", "perplexity", "data_id"}


def record_scores(
    logits: Tensor, labels: Tensor, kinds: Sequence[str], teacher: Tensor | None, temperature: float
) -> Tensor:
    teachers = [] if teacher is None else [teacher]
    return ops.token_scores([logits], teachers, labels, None, list(kinds), temperature, [], 1)


def record_terms(recorder: Recorder, terms: Any) -> list[Tensor]:
    """Returns the values of each `Term`, and the logits of a cross entropy."""
    if not isinstance(terms, Mapping) or not terms:
        raise InputError(
            f"The objective returns {'no term' if terms == {} else f'a {type(terms).__name__}'}. Return "
            'named terms, as in {"error": Term(a value for each row)}.'
        )
    summed = []
    for name, term in terms.items():
        if isinstance(term, CrossEntropy):
            ops.add_loss(ops.cross_entropy(term.logits, term.labels, None, 1.0))
            recorder.step.has_cross_entropy = True
            summed.append(term.logits)
        elif isinstance(term, PerRow):
            _record_rows(recorder, name, term.values)
        else:
            _check(recorder, name, term, terms)
            summed.append(_record_sum(recorder, name, term))
    return summed


def _check(recorder: Recorder, name: Any, term: Any, terms: Mapping[str, Any]) -> None:
    if not isinstance(term, Term) or not isinstance(term.values, Tensor):
        raise InputError(f"The objective's {name} is no Term of a tensor. Wrap it: hyperlaunch.Term(values).")
    if not isinstance(term.weight, int | float) or not math.isfinite(term.weight):
        raise InputError(f"The weight of the objective's {name} is no finite number. Use one such as 0.1.")
    is_the_loss = term.weight == 1 and not any(
        getattr(x, "weight", 1) for x in terms.values() if x is not term
    )
    is_taken = name in _TAKEN or (recorder.step.loads and str(name).startswith("moe_"))
    if not str(name).isidentifier() or is_taken or (name == "loss" and not is_the_loss):
        raise InputError(f"A term cannot be called {name!r} in metrics.jsonl. Use a word such as error.")
    counts = [each for each, row in recorder.step.inputs.items() if not row.dtype.is_floating_point]
    if term.count is not None and (not isinstance(term.count, str) or term.count not in counts):
        raise InputError(
            f"The count of the objective's {name} must be known before the step runs. Name one of the "
            f"batch's tensors of integers ({', '.join(counts)}), or give none."
        )


def _record_sum(recorder: Recorder, name: str, term: Term) -> Tensor:
    values, step, last = term.values, recorder.step, recorder.node(term.values)
    # A mean of all elements, or a sum that names its count, is the same term before it is reduced.
    if last.target is (aten.mean.default if term.count is None else aten.sum.default):
        values = value(first_input(last))
    if not values.dim() or len(values) != step.target.batch.micro_batch_size:
        raise InputError(
            f"{where(last)}: the term {name} has shape {list(values.shape)}, and no value for each row. What "
            "is reduced over a micro-batch depends on the layout. Keep the rows as dim 0, as "
            'reduction="none" does.'
        )
    wide = values if values.dtype == torch.float64 else values.float()
    by_row = wide.reshape(len(values), -1)
    by_row = by_row.mean(1) if term.count is None else by_row.sum(1)
    ops.add_loss(by_row.where(recorder.feed(IS_SAMPLE), 0).sum(), name)
    step.terms[name] = TermSpec(term.count or IS_SAMPLE, float(term.weight))
    return values


def _record_rows(recorder: Recorder, name: str, values: Tensor) -> None:
    """Each micro-batch puts its rows among zeros, so that the sum over all of them is the whole batch's."""
    step = recorder.step
    if step.target.training:
        return
    shape = (step.target.batch.global_batch_size, *values.shape[1:])
    rows = recorder.feed("first_row") + torch.arange(len(values), device=values.device)
    ops.add_loss(values.new_zeros(shape).index_add(0, rows, values), name)
    step.terms[name] = TermSpec(IS_SAMPLE, 0.0, shape)
