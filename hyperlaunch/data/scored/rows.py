"""Scored texts in a sequence. Each has one label, in the place at which its score is read.

                   a decoder's          an encoder's
    tokens         a a a | b b          a a a | b b
    labels         - - 2 | - 0          2 - - | 0 -
    positions      0 1 2 | 0 1          0 1 2 | 0 1

Batches always carry positions, so the padding is a document of its own, which no text sees.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hyperlaunch.data.corpus.packing import Packing
from hyperlaunch.data.corpus.prepare import Corpus, Read
from hyperlaunch.data.pairs import PairSamples
from hyperlaunch.data.parts import PairBuilder, Part, PartBuilder
from hyperlaunch.data.samples import IGNORED, TOKEN_TYPES, Arrays, PackedRows, Samples
from hyperlaunch.data.scored.backbone import Backbone
from hyperlaunch.data.scored.passages import ReadLabelled, ReadScoredPairs
from hyperlaunch.data.sources.files import Source
from hyperlaunch.data.sources.formats import TOKENS
from hyperlaunch.data.sources.token_files import TokenFile
from hyperlaunch.errors import InputError


class ScoredRows(PackedRows):
    def __init__(self, corpus: Corpus, packing: Packing, backbone: Backbone, labels: Sequence[str]) -> None:
        super().__init__(corpus, packing)
        self._targets, self.backbone, self.label_names = corpus.open("targets"), backbone, labels
        self._starts = np.ascontiguousarray(corpus.open("documents")["start"])

    def fill(self, index: int, tokens: np.ndarray, labels: np.ndarray, positions: np.ndarray) -> None:
        super().fill(index, tokens, labels, positions)
        sizes = self.sizes(index)
        ends = sizes.cumsum()
        labels[:] = IGNORED
        labels[ends - sizes if self.backbone.is_encoder else ends - 1] = self._targets_in(index)["label"]

    def fill_types(self, index: int, positions: np.ndarray, types: np.ndarray) -> None:
        num_first = self._targets_in(index)["num_first"].repeat(self.sizes(index))
        types[: len(num_first)] = positions[: len(num_first)] >= num_first

    def _targets_in(self, index: int) -> np.ndarray:
        return self._targets[self._starts.searchsorted(self.pieces(index)[:, 0])]


class ScoredSamples(Samples):
    labels_are_tokens = False

    @property
    def label_names(self) -> Sequence[str]:
        """Empty for pairs."""
        return next((part.label_names for part in self._parts if isinstance(part, ScoredRows)), ())

    def _arrays_of(self, numbers: Sequence[int | None]) -> Arrays:
        arrays = super()._arrays_of(numbers)
        types = np.zeros_like(arrays["tokens"])
        for row, number in enumerate(numbers):
            part, at = (None, 0) if number is None else self._part_of(number)
            if isinstance(part, ScoredRows) and part.backbone.has_token_types:
                part.fill_types(at, arrays["positions"][row], types[row])
        return arrays | {TOKEN_TYPES: types}


class ScoredPairs(ScoredSamples, PairSamples):
    pass


@dataclass
class _ScoredBuilder(PartBuilder):
    labels: tuple[str, ...] = ()

    is_always_packed = True

    @cached_property
    def backbone(self) -> Backbone:
        return Backbone.in_folder(self.pretrained_dir)

    def _rows(self, corpus: Corpus, packing: Packing) -> PackedRows:
        return ScoredRows(corpus, packing, self.backbone, self.labels)

    def _packed(self, *args: Any) -> Part:
        """The spare token at the end of each text is not counted."""
        part = super()._packed(*args)
        return replace(part, num_tokens=part.num_tokens - part.num_documents * (2 if self.in_pairs else 1))


class LabelledBuilder(_ScoredBuilder):
    """For `objective=classify`. Files are often sorted by class, which must not give sequences of one."""

    samples, mixes_records = ScoredSamples, True

    def _read(self) -> Read:
        return ReadLabelled(self.backbone, self.labels, self.seq_len)

    def _contents(
        self, source: Source, files_are_documents: bool
    ) -> Iterator[tuple[Corpus | TokenFile, bool]]:
        refuse_unlabelled(source)
        return super()._contents(source, files_are_documents)


class ScoredPairBuilder(_ScoredBuilder, PairBuilder):
    """For `objective=reward`."""

    samples = ScoredPairs

    @property
    def is_always_trees(self) -> bool:  # type: ignore[override]
        return not self.backbone.is_encoder

    def _read(self) -> Read:
        return ReadScoredPairs(self.backbone)


def refuse_unlabelled(source: Source) -> None:
    if others := source.of_format("text", *TOKENS):
        raise InputError(
            f"objective=classify needs records with a text and a label, and {others[0]} holds none. Name "
            f"such files in {source.key}."
        )
