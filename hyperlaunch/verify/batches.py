"""The batches that `verify` makes up, and how an engine gets them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.data.answers import ADVANTAGES, PLACES_IN_ROW, SAMPLED, WEIGHTS
from hyperlaunch.data.corpus.trees import subtree_ends
from hyperlaunch.data.pairs import describe_pairs
from hyperlaunch.data.samples import IGNORED, SUBTREE_ENDS
from hyperlaunch.engine.engine import Engine, TrimmedBatch
from hyperlaunch.engine.trimming import Longest, TypicalSteps
from hyperlaunch.objectives.documents import num_rows
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, Row


class Padding(NamedTuple):
    """What decides the programs of a run, and the real tokens in each row of the batch that is verified."""

    longest: Longest
    steps: TypicalSteps
    num_steps: int
    lengths: list[int]


def own_rows(engine: Engine, batch: Batch, padding: Padding | None) -> Batch:
    """This rank's, as the run's last step would take them."""
    if padding is None:
        return {name: x[engine.rows.start : engine.rows.stop] for name, x in batch.items()}
    copies = num_rows(batch) // len(padding.lengths)
    trimmer = engine.trimmer([(share, [*x] * copies) for share, x in padding.steps], padding.num_steps)
    arrangement = trimmer.arrange(padding.lengths * copies, padding.num_steps)
    rows = [num_rows(batch) if place is None else place for place in arrangement.places]
    with_fillers = copies_of(batch, 2, only_first_counts=True)
    return TrimmedBatch({name: x[rows] for name, x in with_fillers.items()}, arrangement)


def random_batch(
    batch_shape: BatchShape, vocab_size: int, seed: int, inputs: Mapping[str, Row], num_classes: int = 0
) -> dict[str, Tensor]:
    """For a scaled-down model, whose vocabulary is not the data's."""
    count, length = shape = batch_shape.global_batch_size, batch_shape.seq_len
    random = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(vocab_size, (2, *shape), generator=random)
    labels %= num_classes or vocab_size
    labels[torch.rand(shape, generator=random) < 0.2] = IGNORED
    positions = torch.arange(length) % torch.randint(
        length // 4 + 1, length + 1, (count, 1), generator=random
    )
    batch = {"tokens": tokens, "labels": labels, "positions": positions}
    if SUBTREE_ENDS in inputs:  # one tree in each row: a prompt, and two answers
        sizes = []
        for row, (shared, first) in enumerate(torch.randint(1, length // 3, (count, 2), generator=random)):
            labels[row, :shared] = IGNORED
            positions[row] = torch.arange(length) - first * (torch.arange(length) >= shared + first)
            sizes.append([int(shared + first), int(length - shared - first)])
        arrays = {SUBTREE_ENDS: subtree_ends(positions.numpy()), **describe_pairs(labels.numpy(), sizes)}
        batch |= {name: torch.from_numpy(x) for name, x in arrays.items()}
    batch |= {name: torch.rand(shape, generator=random) for name in (ADVANTAGES, WEIGHTS, SAMPLED)}
    batch[PLACES_IN_ROW] = torch.arange(length).expand(shape)
    batch[IS_SAMPLE] = torch.ones(count, dtype=torch.bool)
    return {name: x for name, x in batch.items() if name in inputs}


def as_whole_rows(batch: Batch) -> Batch:
    """With each row as one document."""
    shape = batch["tokens"].shape
    whole = {"positions": torch.arange(shape[1]).expand(shape), SUBTREE_ENDS: torch.full(shape, shape[1])}
    return {name: whole.get(name, x) for name, x in batch.items()}


def copies_of(batch: Batch, count: int, only_first_counts: bool) -> Batch:
    copies = {name: torch.cat([x] * count) for name, x in batch.items()}
    if only_first_counts and IS_SAMPLE in batch:
        copies[IS_SAMPLE][num_rows(batch) :] = False
    if only_first_counts and "tokens" in batch and "labels" in batch:
        copies["labels"][num_rows(batch) :] = IGNORED
    return copies


def another(batch: Batch) -> Batch:
    """A batch with other tokens, another count of labels and other documents in each row."""
    other = {name: x.roll(1, 0) for name, x in batch.items()}
    if "tokens" in batch and "labels" in batch and batch["labels"].dim() == 2:
        other["tokens"] = other["tokens"].flip(1)
        other["labels"][:, ::3] = IGNORED
    return other
