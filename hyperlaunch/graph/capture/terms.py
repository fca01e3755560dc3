"""Record the terms that an objective returns: each as a sum over the rows that are samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import PLACES, TermSpec, value, where
from hyperlaunch.objectives.terms import IS_SAMPLE, CrossEntropy, PerRow, Term, check_terms, without_rows

aten = torch.ops.aten


def record_scores(
    logits: Tensor, labels: Tensor, kinds: Sequence[str], teacher: Tensor | None, temperature: float
) -> Tensor:
    teachers = [] if teacher is None else [teacher]
    return ops.token_scores([logits], teachers, labels, None, list(kinds), temperature, [], 1)


def record_terms(recorder: Recorder, terms: Any) -> list[Tensor]:
    """Returns the values of each `Term`, and the logits of a cross entropy."""
    check_terms(terms, recorder.step.inputs, has_experts=bool(recorder.step.loads))
    summed = []
    for name, term in terms.items():
        if isinstance(term, CrossEntropy):
            ops.add_loss(ops.cross_entropy(term.logits, term.labels, None, 1.0))
            recorder.step.has_cross_entropy = True
            summed.append(term.logits)
        elif isinstance(term, PerRow):
            _record_rows(recorder, name, term.values)
        else:
            summed.append(_record_sum(recorder, name, term))
    return summed


def _record_sum(recorder: Recorder, name: str, term: Term) -> Tensor:
    values, step, last = term.values, recorder.step, recorder.node(term.values)
    # A mean of all elements, or a sum that names its count, is the same term before it is reduced.
    if last.target is (aten.mean.default if term.count is None else aten.sum.default):
        values = value(first_input(last))
    if not values.dim() or len(values) != step.target.batch.micro_batch_size:
        raise InputError(f"{where(last)}: {without_rows(name, values)}")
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
    ops.add_loss(values.new_zeros(shape).index_add(0, recorder.feed(PLACES), values), name)
    step.terms[name] = TermSpec(IS_SAMPLE, 0.0, shape)
