"""Take a packed batch apart, for a model that runs as it is and so must get each document by itself."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.nn.experts.routed import Routing
from hyperlaunch.nn.lengths import LENGTHS, document_lengths, running_on
from hyperlaunch.objectives.next_token import run_model
from hyperlaunch.objectives.pictures import PICTURES
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch


def num_rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def rows_of(batch: Batch) -> Iterator[Batch]:
    return ({name: x[row : row + 1] for name, x in batch.items()} for row in range(num_rows(batch)))


def parts_of(batch: Batch) -> Iterator[Batch]:
    """Each row as a batch of its own. Packed documents become rows too, unless they are pairs."""
    for part in rows_of(batch):
        if part.keys() - {IS_SAMPLE, PICTURES} != {"tokens", "labels", "positions"}:
            yield part
            continue
        starts = (part["positions"][0, 1:] == 0).nonzero().flatten() + 1
        for start, stop in itertools.pairwise([0, *starts.tolist(), None]):
            yield {name: x if name == IS_SAMPLE else x[:, start:stop] for name, x in part.items()}


def joined_routings(routings: list[Routing], row: Batch) -> list[Routing]:
    """Each layer's routing of a whole row, from those of its documents or answers, which ran one by one."""
    if "positions" not in row:
        return routings
    sizes = [len(places) for places in _runs(row["positions"][0])]
    num_layers, joined = len(routings) // len(sizes), []
    for layer in range(num_layers):
        # An answer has run behind its prompt.
        parts = list(zip(routings[layer::num_layers], sizes, strict=True))
        indices = torch.cat([each.indices[-size:] for each, size in parts])
        logits = [each.logits.flatten(0, -2)[-size:] for each, size in parts if each.logits is not None]
        joined.append(replace(routings[layer], indices=indices, logits=torch.cat(logits)))
    return joined


def _runs(positions: Tensor) -> tuple[Tensor, ...]:
    """The places of each document, prompt or answer."""
    starts = (positions.diff() != 1).nonzero().flatten() + 1
    return torch.arange(len(positions)).tensor_split(starts.tolist())


def with_each_answer_alone(objective: Callable[..., Any], model: nn.Module, row: Batch) -> Any:
    given = {name: x for name, x in row.items() if name not in ("targets", PICTURES)}
    return objective(_EachAnswerAlone(model, row), given)


class _EachAnswerAlone(nn.Module):
    """Gives the logits of a row of pairs, from a run of the model for each answer with its own prompt."""

    def __init__(self, model: nn.Module, row: Batch) -> None:
        super().__init__()
        self.model, self._row = model, row

    def forward(self, tokens: Tensor) -> Tensor:
        positions, path, logits = self._row["positions"][0], torch.arange(0), []
        row: Any = {**self._row, LENGTHS: document_lengths(self._row)}
        for places in _runs(positions):
            path = torch.cat([path[: int(positions[places[0]])], places])
            alone: Any = {
                name: row[name][:, path] for name in ("tokens", "targets", PICTURES, LENGTHS) if name in row
            }
            with running_on(alone):
                logits.append(run_model(self.model, alone)[0][:, -len(places) :])
        return torch.cat(logits, 1)
