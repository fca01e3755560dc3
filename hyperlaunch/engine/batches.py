"""Which samples a rank takes at each step."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch

from hyperlaunch.data.answers import AnswerRows
from hyperlaunch.data.custom_dataset import DatasetSamples
from hyperlaunch.data.load import Data
from hyperlaunch.data.prefetch import prefetch
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.data.samples import Arrays, Samples
from hyperlaunch.engine.engine import Engine, TrimmedBatch
from hyperlaunch.engine.trimming import Longest, Trimmer, TypicalSteps
from hyperlaunch.errors import InputError
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, Row

_ROWS_TO_JUDGE_BY, _STEPS_TO_JUDGE_BY = 1024, 16  # which programs pay; the fewer of the two

LookAhead = Callable[[Batch], None]
"""Told of each batch as it is made, some steps before its own."""


def training_batches(
    samples: Samples,
    names: Collection[str],
    trimmer: Trimmer,
    length: RunLength,
    look_ahead: LookAhead = lambda _: None,
) -> Iterator[tuple[int, Batch]]:
    """The position is a count of samples, so it holds on any layout and after a change of batch size.

    A run that counts epochs fills the last batch of each with padding, and not with samples of the next.
    """

    def read(number: int) -> tuple[int, Batch]:
        indices, stop = _samples_of(length, number)
        batch = _trimmed(samples, names, trimmer, samples.evened(indices, stop), stop, number)
        look_ahead(batch)
        return number, batch

    return prefetch(map(read, length.steps_left))


def evaluation_batches(samples: Samples, engine: Engine, count: int) -> Iterator[Batch]:
    """The first `count` samples, each once. Every rank gets the same number of batches. Collective."""
    batch = engine.target.batch
    size = batch.global_batch_size
    firsts = range(0, count, size)

    def lengths(number: int) -> list[int]:
        return _lengths(samples, batch.seq_len, range(firsts[number], firsts[number] + size), count)

    trimmer = engine.trimmer(_typical(lengths, len(firsts), size), len(firsts), training=False)

    def read(first: int) -> Batch:
        trimmed = _trimmed(samples, engine.inputs, trimmer, range(first, first + size), count, len(firsts))
        engine.look_ahead(trimmed)
        return trimmed

    return prefetch(map(read, firsts))


def answer_batch(
    rows: AnswerRows, names: Collection[str], trimmer: Trimmer, step: int, numbers: range | None = None
) -> TrimmedBatch:
    """This rank's share of the rows with these `numbers`, or of all."""
    numbers = range(len(rows.lengths)) if numbers is None else numbers
    arrangement = trimmer.arrange([rows.lengths[number] for number in numbers], step)
    own = [None if place is None else numbers[place] for place in arrangement.places]
    return TrimmedBatch(as_tensors(rows.arrays(own), names), arrangement)


def longest_rows(data: Data, seq_len: int) -> Longest:
    """An objective may evaluate the training rows too, as DPO does for its reference."""
    of_training = data.train.longest(seq_len)
    return Longest(of_training, max(of_training, data.eval.longest(seq_len) if data.eval else 0))


def typical_steps(samples: Samples, length: RunLength) -> TypicalSteps:
    """They are the same wherever the launch begins, and wherever the run ends."""
    train, whole = length.train, RunLength(length.train, length.epoch_size)

    def lengths(number: int) -> list[int]:
        return _lengths(samples, train.seq_len, *_samples_of(whole, number + 1))

    in_an_epoch = -(-length.epoch_size // train.global_batch_size)
    return _typical(lengths, in_an_epoch if length.by_epoch else _STEPS_TO_JUDGE_BY, train.global_batch_size)


def _typical(lengths: Callable[[int], list[int]], num_steps: int, batch_size: int) -> TypicalSteps:
    """The first few stand for all but the last, which may be short."""
    count = min(num_steps - 1, _STEPS_TO_JUDGE_BY, max(_ROWS_TO_JUDGE_BY // batch_size, 1))
    first = [((num_steps - 1) / num_steps / count, lengths(number)) for number in range(count)]
    return [*first, (1 / num_steps, lengths(num_steps - 1))] if num_steps else []


def _samples_of(length: RunLength, number: int) -> tuple[range, int]:
    """A step's indices, and the first that is padding."""
    first = length.samples_after(number - 1)
    return range(first, first + length.train.global_batch_size), length.samples_after(number)


def _lengths(samples: Samples, seq_len: int, indices: Sequence[int], stop: int) -> list[int]:
    if samples.has_padding:
        return samples.lengths(samples.row_numbers(indices, stop))
    return [seq_len if index < stop else 0 for index in indices]


def _trimmed(
    samples: Samples, names: Collection[str], trimmer: Trimmer, indices: Sequence[int], stop: int, step: int
) -> TrimmedBatch:
    lengths = _lengths(samples, trimmer.batch.seq_len, indices, stop)
    arrangement = trimmer.arrange(lengths, step)
    own = [stop if place is None else indices[place] for place in arrangement.places]
    return TrimmedBatch(as_tensors(samples.arrays(own, stop), names), arrangement)


def as_tensors(arrays: Arrays, names: Collection[str]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(arrays[name]) for name in names}


def check_inputs(samples: Samples, inputs: Mapping[str, Row], is_custom_objective: bool) -> list[str]:
    """Refuse data that lacks what the objective takes. Returns notes on what that leaves unused."""
    if isinstance(samples, DatasetSamples):
        given, first = samples.dataset.given, samples.dataset.first
    elif is_custom_objective and len(samples):
        given, first = "data.path", {name: x[0] for name, x in samples.arrays(range(1)).items()}
        if "positions" in first and "positions" not in inputs:
            raise InputError(
                "data.path holds documents to pack, and an objective that declares its batch takes no packed "
                "ones. Use data.pack=false, or leave out @takes."
            )
    else:
        return []
    for name, row in inputs.items():
        if name == IS_SAMPLE:
            continue
        if name not in first or not row.fits(first[name]):
            found = ", ".join(
                f"{each} {x.dtype}{list(x.shape)}" for each, x in first.items() if each != IS_SAMPLE
            )
            raise InputError(
                f"The objective takes {name} as {row.dtype}{list(row.shape)} for each sample, and {given} "
                f"gives {found}. Change the one or the other."
            )
    unused = [name for name in first if name not in inputs and name != IS_SAMPLE]
    return [f"The objective does not take {', '.join(unused)}, which {given} gives."] if unused else []
