"""Take a packed batch apart, for a model that runs as it is and so must get each document by itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.data.answers import OF_ANSWERS
from hyperlaunch.data.samples import IGNORED, SUBTREE_ENDS, TOKEN_TYPES
from hyperlaunch.nn.experts.routed import Routing
from hyperlaunch.nn.lengths import LENGTHS, document_lengths, running_on
from hyperlaunch.objectives.next_token import run_model
from hyperlaunch.objectives.pictures import PICTURES
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch

_IS_DUE = "is due"  # in the batch of one round: [rows, tokens], false where a branch waits for another
# These go with each part of a row.
_BESIDE_TOKENS = {IS_SAMPLE, PICTURES, SUBTREE_ENDS, TOKEN_TYPES, _IS_DUE, *OF_ANSWERS}


def num_rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def rows_of(batch: Batch) -> Iterator[Batch]:
    return ({name: x[row : row + 1] for name, x in batch.items()} for row in range(num_rows(batch)))


def parts_of(batch: Batch) -> Iterator[Batch]:
    """Each row as a batch of its own. Packed documents become rows too, unless they are pairs.

    A branch of a tree becomes a sample again. Its ancestors' labels count in the sample that brought them.
    """
    for row in rows_of(batch):
        if row.keys() - _BESIDE_TOKENS != {"tokens", "labels", "positions"}:
            yield row
        elif SUBTREE_ENDS in row:
            for path, num_own in _due_paths(row):
                sample = _part(row, path)
                sample["labels"][:, :-num_own] = IGNORED
                yield sample
        else:
            starts = (row["positions"][0, 1:] == 0).nonzero().flatten() + 1
            for start, stop in pairwise([0, *starts.tolist(), None]):
                yield _part(row, slice(start, stop))


def _part(row: Batch, places: Tensor | slice) -> dict[str, Tensor]:
    kept = {name: x for name, x in row.items() if name not in (SUBTREE_ENDS, _IS_DUE)}
    return {name: x if name == IS_SAMPLE else x[:, places] for name, x in kept.items()}


def rounds_of(batch: Batch) -> Tensor:
    """[rows, tokens]: the round in which each branch runs, or -1 for padding. A pair runs in one.

    Taken apart, a row of trees may have many times its tokens. A round has about twice a row's, and goes
    through backward before the next, so that memory does not grow with what the trees save.
    """
    rounds = torch.full_like(batch["positions"], -1)
    for positions, labels, own in zip(batch["positions"], batch["labels"], rounds, strict=True):
        total = number = 0
        for index, (path, num_own) in enumerate(_paths(positions)):
            if not has_pairs(batch) or index % 2 == 0:
                number = total // (2 * len(positions))
            if (labels[path[-num_own:]] >= 0).any():
                own[path[-num_own:]] = number
            total += len(path)
    return rounds


def in_round(batch: Batch, is_due: Tensor) -> Batch:
    """The batch in which only those places count."""
    due = {_IS_DUE: is_due, "labels": batch["labels"].where(is_due, IGNORED)}
    due[IS_SAMPLE] = batch[IS_SAMPLE] & is_due.any(1)
    if has_pairs(batch):
        last_places = batch["ends"][..., 0].clamp(max=is_due.shape[1]) - 1
        due["pairs"] = batch["pairs"] & is_due.gather(1, last_places)
    return {**batch, **due}


def joined_routings(routings: list[Routing], row: Batch) -> list[Routing]:
    """Each layer's routing of a whole row, from those of its documents or branches, which ran one by one."""
    if "positions" not in row:
        return routings
    sizes = [len(places) for places in _runs(row["positions"][0])]
    num_layers, joined = len(routings) // len(sizes), []
    for layer in range(num_layers):
        # A branch has run behind its ancestors.
        parts = list(zip(routings[layer::num_layers], sizes, strict=True))
        indices = torch.cat([each.indices[-size:] for each, size in parts])
        logits = [each.logits.flatten(0, -2)[-size:] for each, size in parts if each.logits is not None]
        joined.append(replace(routings[layer], indices=indices, logits=torch.cat(logits)))
    return joined


def _runs(positions: Tensor) -> tuple[Tensor, ...]:
    """The places of each document or branch."""
    starts = (positions.diff() != 1).nonzero().flatten() + 1
    return torch.arange(len(positions)).tensor_split(starts.tolist())


def _paths(positions: Tensor) -> Iterator[tuple[Tensor, int]]:
    """For each document or branch: the places of its ancestors and then its own, and how many those are."""
    path = torch.arange(0)
    for places in _runs(positions):
        path = torch.cat([path[: int(positions[places[0]])], places])
        yield path, len(places)


def _due_paths(row: Batch) -> Iterator[tuple[Tensor, int]]:
    for path, num_own in _paths(row["positions"][0]):
        if _IS_DUE not in row or row[_IS_DUE][0, path[-1]]:
            yield path, num_own


def has_pairs(batch: Batch) -> bool:
    return {"positions", "ends", "pairs"} <= batch.keys()


def with_each_answer_alone(objective: Callable[..., Any], model: nn.Module, row: Batch) -> Any:
    given = {name: x for name, x in row.items() if name not in ("targets", PICTURES)}
    return objective(_EachAnswerAlone(model, row), given)


class _EachAnswerAlone(nn.Module):
    """Gives the logits of a row of pairs, from a run of the model for each answer with its own prompt."""

    def __init__(self, model: nn.Module, row: Batch) -> None:
        super().__init__()
        self.model, self._row = model, row

    def forward(self, tokens: Tensor) -> Tensor:
        row: Any = {**self._row, LENGTHS: document_lengths(self._row)}
        logits, places = [], []
        for path, num_own in _due_paths(row):
            alone: Any = {
                name: row[name][:, path] for name in ("tokens", "targets", PICTURES, LENGTHS) if name in row
            }
            with running_on(alone):
                logits.append(run_model(self.model, alone)[0][:, -num_own:])
            places.append(path[-num_own:])
        found = torch.cat(logits, 1)
        whole = found.new_zeros(*tokens.shape, found.shape[-1])
        return whole.index_copy(1, torch.cat(places).to(found.device), found)
