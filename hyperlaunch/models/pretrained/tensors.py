"""Read boxes and checksums of the tensors in safetensors files."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hyperlaunch.hub.model_files import unreadable_weights
from hyperlaunch.models.pretrained.config import stored_quantization
from hyperlaunch.models.pretrained.expert_stacks import find_stacks
from hyperlaunch.models.pretrained.pieces import Piece, Pieces, pieces_in, shape_of, within
from hyperlaunch.models.pretrained.prequantized import find_quantized, is_for_serving
from hyperlaunch.nn.slices import Slices, overlap, slices

_FLOATS = ("F16", "BF16", "F32", "F64")
_ELEMENTS_AT_ONCE = 2**24


class TensorFiles:
    """`key` is the config key that led to the files."""

    def __init__(self, key: str, files: Iterable[Path]) -> None:
        self._key = key
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self.metadata: dict[str, str] = {}
        for file in files:
            with self._opened(file) as tensors:
                self.metadata |= tensors.metadata() or {}
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    header = tensors.get_slice(name)
                    self._files[name] = file
                    self.shapes[name], self.dtypes[name] = tuple(header.get_shape()), header.get_dtype()
        settings = cache(lambda: stored_quantization(next(iter(self._files.values())).parent))
        self.quantized = find_quantized(self.shapes, self.dtypes, self._stored, settings)
        """They read as fp32, and their parts have no names of their own."""
        for name, quantized in self.quantized.items():
            for part in set(quantized.parts) - {name}:
                del self.shapes[part]
            self.shapes[name], self.dtypes[name] = quantized.shape, "F32"
        for name in list(filter(is_for_serving, self.shapes)) if self.quantized else ():
            del self.shapes[name]
        self.stacks = find_stacks(self.shapes)
        """Those that the files hold as a matrix for each expert. They are read like any other tensor."""
        self.stored_names = list(self.shapes)
        for name, experts in self.stacks.items():
            num_rows, num_columns = self.shapes[experts[0][0]]
            self.shapes[name] = (len(experts), len(experts[0]) * num_rows, num_columns)
            self.dtypes[name] = self.dtypes[experts[0][0]]
        self.assembled: dict[str, Pieces] = {}

    def assemble(self, name: str) -> None:
        """If the name spells out pieces of tensors that the files have, it can be read from now on."""
        pieces = pieces_in(name)
        if pieces and all(piece.stored in self.shapes for piece in pieces):
            self.assembled[name] = pieces
            self.shapes[name], self.dtypes[name] = shape_of(pieces), self.dtypes[pieces[0].stored]

    def is_float(self, name: str) -> bool:
        return self.dtypes[name] in _FLOATS

    def fill(self, name: str, offsets: Sequence[int], out: Tensor) -> None:
        if name in self.stacks:
            for parts, matrix in zip(self.stacks[name][offsets[0] :], out.detach(), strict=False):
                self._fill_from_parts(parts, offsets[1:], matrix)
        elif name in self.assembled:
            for piece in within(self.assembled[name], slices(offsets, out.shape)):
                self._fill_piece(piece, out.detach()[piece.box])
        elif name in self.quantized and out.dim() == 3 and len(out) > 1:  # One expert at a time.
            for expert, matrix in enumerate(out.detach().split(1), start=offsets[0]):
                self.fill(name, (expert, *offsets[1:]), matrix)
        elif out.numel():
            out.detach().copy_(self.read(name, offsets, out.shape))

    def _fill_from_parts(self, parts: list[str], offsets: Sequence[int], out: Tensor) -> None:
        for number, part in enumerate(parts):
            shape = self.shapes[part]
            if shared := overlap(slices((number * shape[0], 0), shape), slices(offsets, out.shape)):
                self.fill(part, [each.start for each in shared[0]], out[shared[1]])

    def _fill_piece(self, piece: Piece, out: Tensor) -> None:
        spanned = out.new_empty([each[-1] + 1 - each.start for each in piece.ranges])
        self.fill(piece.stored, [each.start for each in piece.ranges], spanned)
        out.copy_(spanned[tuple(slice(None, None, each.step) for each in piece.ranges)].permute(piece.dims))

    def read(self, name: str, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """The file is mapped, and opened for each box, so that only this box's pages are ever resident."""
        box = slices(offsets, sizes)
        return (
            self.quantized[name].values(box).contiguous()
            if name in self.quantized
            else self._stored(name, box)
        )

    def whole(self, name: str) -> Tensor:
        return self.read(name, [0] * len(self.shapes[name]), self.shapes[name])

    def sha256(self, name: str) -> str:
        """Of the tensor's type, shape and bytes, so it does not matter which file holds it."""
        digest = hashlib.sha256(f"{self.dtypes[name]} {list(self.shapes[name])}".encode())
        parts = [*itertools.chain(*self.stacks.get(name, [])), *(x.stored for x in pieces_in(name))]
        for part in parts:
            digest.update(self.sha256(part).encode())
        for rows in () if parts else self._in_parts(name):
            digest.update(rows.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _stored(self, name: str, box: Slices = ()) -> Tensor:
        with self._opened(self._files[name]) as tensors:
            return tensors.get_slice(name)[box] if box else tensors.get_tensor(name)

    def _in_parts(self, name: str) -> Iterator[Tensor]:
        shape = self.shapes[name]
        if name in self.quantized:
            yield from map(self._stored, self.quantized[name].parts)
            return
        if math.prod(shape) <= _ELEMENTS_AT_ONCE:
            yield self.whole(name)
            return
        num_rows, *rest = shape
        stride = max(_ELEMENTS_AT_ONCE // math.prod(rest), 1)
        for start in range(0, num_rows, stride):
            yield self.read(name, [start, *[0] * len(rest)], [min(stride, num_rows - start), *rest])

    @contextmanager
    def _opened(self, file: Path) -> Iterator[Any]:
        try:
            with safe_open(file, framework="pt") as tensors:
                yield tensors
        except (SafetensorError, OSError) as error:
            raise unreadable_weights(self._key, file, error) from None
