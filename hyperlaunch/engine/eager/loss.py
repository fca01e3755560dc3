"""Run the objective on a rank's micro-batches, and add up its terms as a captured step does."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.pass_config import MoeConfig
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.totals import Totals
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import TermSpec
from hyperlaunch.nn.experts.routed import Routing, observed_by
from hyperlaunch.objectives.balance import balance_terms, loads, why_not_balanced
from hyperlaunch.objectives.documents import (
    has_pairs,
    joined_routings,
    num_rows,
    parts_of,
    rows_of,
    with_each_answer_alone,
)
from hyperlaunch.objectives.terms import (
    IS_SAMPLE,
    Batch,
    CrossEntropy,
    ModelWithLoss,
    Objective,
    PerRow,
    Row,
    Term,
    check_terms,
    count_of,
    first_count,
    without_rows,
)


class StepLoss:
    """For one step. `batch` has this rank's rows, and `saved_buffers` the names of those by their ids."""

    def __init__(
        self,
        model: ModelWithLoss,
        objective: Objective,
        inputs: Mapping[str, Row],
        shape: BatchShape,
        batch: Batch,
        world: World,
        moe: MoeConfig,
        saved_buffers: Mapping[int, str],
    ) -> None:
        self._model, self._objective, self._inputs, self._world = model, objective, inputs, world
        self._moe, self._saved_buffers = moe, saved_buffers
        integers = (name for name, row in inputs.items() if not row.dtype.is_floating_point)
        names = list(dict.fromkeys([first_count(inputs), *integers]))
        counts = torch.stack([count_of(name, batch) for name in names]).double()
        world.add_up(counts)
        self._counts = dict(zip(names, counts.tolist(), strict=True))
        self._shape = shape
        self._terms: dict[str, TermSpec] = {}
        self._sums: dict[str, Tensor] = {}
        self._loads: dict[str, str | None] = {}

    def of(self, batch: Batch, places: Tensor, lengths: Tensor, with_targets: bool) -> Tensor:
        """What a micro-batch adds to the loss. Rows that only fill it are left out, and the others cut."""
        is_sample = batch[IS_SAMPLE]
        places, lengths = places[is_sample], lengths[is_sample]
        batch = {name: x[is_sample].to(self._world.device) for name, x in batch.items()}
        shares = [torch.zeros((), device=self._world.device)]
        if ("positions" in batch and self._objective.takes_tokens) or self._objective.tower:
            for row, place, length in zip(rows_of(batch), places.split(1), lengths.tolist(), strict=False):
                row = self._cut(row, length)
                shares += self._shares(row, list(parts_of(row)), place, with_targets)
        elif len(places):
            batch = self._cut(batch, int(lengths.max()))
            shares += self._shares(batch, [batch], places, with_targets)
        return torch.stack([share.float() for share in shares]).sum()

    def totals(self) -> Totals:
        """Of all ranks, which need not have met the same terms. The host waits here."""
        terms = {name: astuple(term) for name, term in self._terms.items()}
        own = terms, self._loads, {name: x.tolist() for name, x in self._sums.items()}
        tensor = partial(torch.tensor, dtype=torch.float64, device=self._world.device)
        specs, biases, sums = dict[str, TermSpec](), dict[str, str | None](), dict[str, Tensor]()
        for their_terms, their_loads, their_sums in self._world.gather(own):
            specs |= {
                name: TermSpec(count, x, tuple(shape)) for name, (count, x, shape, _) in their_terms.items()
            }
            biases |= their_loads
            sums |= {name: sums.get(name, 0) + tensor(x) for name, x in their_sums.items()}
        counts = {name: tensor(count) for name, count in self._counts.items()}
        return Totals(specs, {"": tensor(0)} | sums, counts, "" in sums, biases)

    def _cut(self, rows: Batch, length: int) -> Batch:
        if length == self._shape.seq_len:
            return rows
        shapes = {name: row.shape for name, row in self._objective.rows(length, self._shape.packed).items()}
        return {name: x[:, : shapes[name][0]] if shapes.get(name) else x for name, x in rows.items()}

    def _shares(
        self, rows: Batch, parts: list[Batch], places: Tensor, with_targets: bool
    ) -> Iterator[Tensor]:
        routings: list[Routing] = []
        for part in parts:
            with observed_by(routings.append if self._moe.has_terms or self._moe.bias_rate else None):
                terms = self._run(part, with_targets)
            check_terms(terms, self._inputs, has_experts=bool(routings))
            of_row = part["tokens"].shape[1] / rows["tokens"].shape[1] if len(parts) > 1 else 1.0
            for name, term in terms.items():
                if isinstance(term, CrossEntropy):
                    logits, labels = term.logits.flatten(0, -2).float(), term.labels.flatten()
                    total = F.cross_entropy(logits, labels.where(labels >= 0, -100), reduction="sum")
                    yield self._add("", total, TermSpec("labels", 1.0))
                elif isinstance(term, PerRow):
                    self._add_rows(name, term.values, places)
                else:
                    total = _sum_of(name, term, num_rows(part)) * (of_row if term.count is None else 1)
                    yield self._add(name, total, TermSpec(term.count or IS_SAMPLE, float(term.weight)))
        if routings:
            yield from self._balance(joined_routings(routings, rows), rows)

    def _run(self, part: Batch, with_targets: bool) -> Any:
        part = {**part, "targets": part["labels"].clamp(min=0)} if with_targets else part
        if has_pairs(part):
            return with_each_answer_alone(self._objective.function, self._model.model, part)
        return self._model(part)

    def _balance(self, layers: list[Routing], rows: Batch) -> Iterator[Tensor]:
        count = first_count(self._inputs)
        for number, routing in enumerate(layers):
            bias = self._saved_buffers.get(id(routing.bias))
            if reason := why_not_balanced(self._moe, routing, bias is not None, num_rows(rows)):
                raise InputError(reason)
            load, name = loads(routing, rows), f"load of {bias or number}"
            self._add(name, load.sum(0), TermSpec(count, 0.0, (routing.num_experts,)))
            self._loads[name] = bias
            for name, term in balance_terms(self._moe, routing, load, rows, count).items():
                yield self._add(name, term.values.sum() / len(layers), TermSpec(count, term.weight))

    def _add_rows(self, name: str, values: Tensor, places: Tensor) -> None:
        """Only an evaluation gives them back."""
        if not torch.is_grad_enabled():
            whole = values.new_zeros(self._shape.global_batch_size, *values.shape[1:])
            whole[places.to(values.device)] = values
            self._add(name, whole, TermSpec(IS_SAMPLE, 0.0, tuple(whole.shape)))

    def _add(self, name: str, total: Tensor, spec: TermSpec) -> Tensor:
        """Returns its share of the loss. The term without a name is the cross entropy."""
        self._sums[name] = self._sums.get(name, 0) + total.detach().double()
        if name:
            self._terms[name] = spec
        if not spec.weight:
            return total.new_zeros(())
        return total * (spec.weight / max(self._counts[spec.count], 1))


def _sum_of(name: str, term: Term, num_rows: int) -> Tensor:
    """Over the rows. One number is the micro-batch's mean, or its sum if the term names a count."""
    values = term.values if term.values.dtype == torch.float64 else term.values.float()
    if not values.dim() and term.count is None:
        return values * num_rows
    if not values.dim() and (term.values.grad_fn is None or term.values.grad_fn.name() == "SumBackward0"):
        return values
    if not values.dim() or len(values) != num_rows:
        raise InputError(f"In the objective, {without_rows(name, values)}")
    by_row = values.reshape(num_rows, -1)
    return by_row.mean(1).sum() if term.count is None else by_row.sum()
