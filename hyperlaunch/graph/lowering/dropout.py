"""Dropout as a pure function, whose mask is the same on every layout."""

from torch import Tensor

from hyperlaunch.graph.lowering.random_bits import RandomBits


def dropout(x: Tensor, probability: float, bits: RandomBits) -> Tensor:
    return x * (bits(x.shape) >= int(probability * 2**32)) * (1 / (1 - probability))
