"""Which samples a rank takes at each step."""

from collections.abc import Iterator

import torch

from hyperlaunch.data.order import Batching
from hyperlaunch.data.prefetch import prefetch
from hyperlaunch.data.samples import Samples
from hyperlaunch.train.loop import Tensors


def training_batches(
    samples: Samples, rows: range, batch_size: int, steps: range, first_sample: int, by_epoch: bool = False
) -> Iterator[tuple[int, Tensors]]:
    """The position is a count of samples, so it holds on any layout and after a change of batch size.

    `by_epoch` fills the last batch of each epoch with padding, and not with samples of the next epoch.
    """
    batching = Batching(batch_size, len(samples) if by_epoch else None)

    def read(number: int) -> tuple[int, Tensors]:
        first = batching.position_after(first_sample, number - steps.start)
        return number, _read_rows(samples, rows, first, batching.position_after(first, 1))

    return prefetch(map(read, steps))


def evaluation_batches(samples: Samples, rows: range, batch_size: int, count: int) -> Iterator[Tensors]:
    """The first `count` samples, each once. Every rank gets the same number of batches."""
    return prefetch(_read_rows(samples, rows, first, count) for first in range(0, count, batch_size))


def _read_rows(samples: Samples, rows: range, first: int, stop: int) -> Tensors:
    """This rank's rows of the batch that begins at sample `first`."""
    batch = samples.batch(range(first + rows.start, first + rows.stop), stop)
    positions = None if batch.positions is None else torch.from_numpy(batch.positions)
    return torch.from_numpy(batch.tokens), torch.from_numpy(batch.labels), positions
