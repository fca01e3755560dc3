"""Dropout as a pure function, whose mask is the same on every layout."""

from torch import Tensor

from hyperlaunch.graph.lowering.random_bits import RandomBits


def dropout(
    x: Tensor, probability: float, key: Tensor, first_row: Tensor, num_rows: int, batch_dim: int | None = 0
) -> Tensor:
    """`x` belongs to the `num_rows` sequences of the global batch that begin at `first_row`."""
    drawn = RandomBits(key, first_row, num_rows, batch_dim)(x.shape)
    return x * (drawn >= int(probability * 2**32)) * (1 / (1 - probability))
