"""The tensors by which pictures reach a model.

A batch has `PICTURES`, with a picture's number at each of its places. A captured step gets these instead:

    features     [rows, tokens, width]   the tower's results at those places, and zeros elsewhere
    gradient     [rows, tokens, width]   where the step adds that of the features, if the tower trains
    MROPE        [rows, tokens, 3]       each token's time, row and column within its document
    BLOCKS       [rows, tokens]          one number for the tokens that all see each other, and -1 for text
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.data.corpus.trees import subtree_ends
from hyperlaunch.data.pictures.gallery import NO_PICTURE, PICTURES, Gallery, pictures_in

if TYPE_CHECKING:
    from hyperlaunch.objectives.terms import Row

MROPE, BLOCKS = f"{PICTURES}.mrope", f"{PICTURES}.blocks"
_FEATURES, _GRADIENT = f"{PICTURES}.features", f"{PICTURES}.gradient"


class TowerSpec(Protocol):
    """What the compiler has to know of a model's tower."""

    @property
    def trains(self) -> bool: ...

    def holds(self, name: str) -> bool: ...

    def feeds(self, seq_len: int, dtype: torch.dtype, training: bool) -> "dict[str, Row]": ...


def features_name(level: int) -> str:
    return f"{_FEATURES}{level}"


def gradient_name(features: str) -> str:
    return features.replace(_FEATURES, _GRADIENT)


def is_features(name: str) -> bool:
    return name.startswith(_FEATURES)


def is_resident(name: str) -> bool:
    """Such a feed stays on the device, where the tower writes or reads it."""
    return name.startswith((_FEATURES, _GRADIENT))


def is_of_pictures(name: str) -> bool:
    return name == PICTURES or name in (MROPE, BLOCKS) or is_resident(name)


def pictures_of(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in batch.items() if is_of_pictures(name)}


def blocks_of(numbers: np.ndarray) -> np.ndarray:
    """Each run of features is a block, so the crops of one picture are several."""
    is_feature = numbers != NO_PICTURE
    begins = is_feature & (np.diff(numbers, axis=1, prepend=NO_PICTURE) != 0)
    return np.where(is_feature, begins.cumsum(1), -1)


def mrope_of(numbers: np.ndarray, positions: np.ndarray, gallery: Gallery) -> np.ndarray:
    """A picture takes as many positions as its longer side has tokens, and the text goes on from there."""
    mrope, ends = np.repeat(positions[..., None], 3, -1), subtree_ends(positions)
    for row, own in enumerate(mrope):
        for number, places in pictures_in(numbers[row]):
            grid = np.divmod(np.arange(len(places)), gallery[number].num_columns)
            offsets = np.stack([np.zeros_like(places), *grid], -1)  # [features, 3]
            own[places] = own[places[0]] + offsets
            own[places[-1] + 1 : ends[row, places[-1]]] -= len(places) - (offsets.max() + 1)
    return mrope
