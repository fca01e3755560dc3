"""Which samples a rank takes at each step."""

from collections.abc import Callable, Collection, Iterator, Mapping

import torch

from hyperlaunch.data.custom_dataset import DatasetSamples
from hyperlaunch.data.prefetch import prefetch
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.data.samples import Arrays, Samples
from hyperlaunch.errors import InputError
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, Row

LookAhead = Callable[[Batch], None]
"""Told of each batch as it is made, some steps before its own."""


def _nothing(batch: Batch) -> None:
    pass


def training_batches(
    samples: Samples, names: Collection[str], rows: range, length: RunLength, look_ahead: LookAhead = _nothing
) -> Iterator[tuple[int, Batch]]:
    """The position is a count of samples, so it holds on any layout and after a change of batch size.

    A run that counts epochs fills the last batch of each with padding, and not with samples of the next.
    """

    def read(number: int) -> tuple[int, Batch]:
        first, stop = length.samples_after(number - 1), length.samples_after(number)
        indices = samples.evened(range(first, first + length.train.global_batch_size), stop)
        batch = as_tensors(samples.arrays(indices[rows.start : rows.stop], stop), names)
        look_ahead(batch)
        return number, batch

    return prefetch(map(read, length.steps_left))


def evaluation_batches(
    samples: Samples,
    names: Collection[str],
    rows: range,
    batch_size: int,
    count: int,
    look_ahead: LookAhead = _nothing,
) -> Iterator[Batch]:
    """The first `count` samples, each once. Every rank gets the same number of batches."""

    def read(first: int) -> Batch:
        batch = as_tensors(samples.arrays(range(first + rows.start, first + rows.stop), count), names)
        look_ahead(batch)
        return batch

    return prefetch(map(read, range(0, count, batch_size)))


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
