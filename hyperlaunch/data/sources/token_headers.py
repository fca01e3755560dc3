"""Where the tokens lie in each kind of token file: NumPy's, Megatron's and nanoGPT's."""

import io
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyperlaunch.data.sources.formats import format_of
from hyperlaunch.errors import InputError

# The mark, the version, the code of the type, and the numbers of sequences and of documents.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MARK = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The shards of llm.c and modded-nanogpt open with 256 int32: a mark, a version and the number of tokens.
_SHARD_HEADER_BYTES = 1024
_SHARD_TYPES = {20240520: "<u2", 20240801: "<u4"}
_NUMPY_HEADER_BYTES = 4096


class Content(NamedTuple):
    """The bytes of a file, wherever it lies. `read` takes a start and a count, and stops at the end."""

    name: str
    size: int
    read: Callable[[int, int], bytes]


class TokenLayout(NamedTuple):
    dtype: str
    offset: int
    num_tokens: int


def read_layout(file: Content, index: Content | None) -> TokenLayout:
    """`index` is the .idx beside the file, if there is one."""
    if format_of(Path(file.name)) == "npy":
        return _numpy_layout(file)
    return _megatron_layout(file, index) if index else _nanogpt_layout(file)


def _numpy_layout(file: Content) -> TokenLayout:
    header, npy = io.BytesIO(file.read(0, _NUMPY_HEADER_BYTES)), np.lib.format
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(header)[0] == 1 else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(header)
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        if len(shape) == 1 and file.size < header.tell() + shape[0] * dtype.itemsize:
            raise ValueError("it is shorter than its header says")
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{file.name} is not a whole .npy array ({error}). Write it with numpy.save."
        ) from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise InputError(f"{file.name} holds {dtype} of shape {list(shape)}. Save integers in one dimension.")
    return TokenLayout(dtype.str, header.tell(), shape[0])


def _megatron_layout(file: Content, index: Content) -> TokenLayout:
    """The sequences lie one after another, so the last one's place and length give the number of tokens."""
    try:
        mark, version, code, count, _ = _INDEX_HEADER.unpack(index.read(0, _INDEX_HEADER.size))
        if mark != _INDEX_MARK or version != 1 or 12 * count > index.size:
            raise ValueError
        dtype, length, start = _INDEX_TYPES[code], 0, 0
        if count:  # The header is followed by each one's length as int32, then by its first byte as int64.
            (length,) = struct.unpack("<i", index.read(_INDEX_HEADER.size + 4 * (count - 1), 4))
            (start,) = struct.unpack("<q", index.read(_INDEX_HEADER.size + 4 * count + 8 * (count - 1), 8))
    except (struct.error, ValueError, KeyError):
        raise InputError(
            f"{index.name} is not a whole index of tokens, as Megatron's preprocess_data.py writes it. "
            "Copy or write it again."
        ) from None
    layout = TokenLayout(dtype, 0, start // np.dtype(dtype).itemsize + length)
    return _whole(file, layout, Path(index.name).name)


def _nanogpt_layout(file: Content) -> TokenLayout:
    start = np.frombuffer(file.read(0, _SHARD_HEADER_BYTES), "<u4", min(file.size, _SHARD_HEADER_BYTES) // 4)
    if len(start) >= 3 and int(start[0]) in _SHARD_TYPES:
        layout = TokenLayout(_SHARD_TYPES[int(start[0])], _SHARD_HEADER_BYTES, int(start[2]))
        return _whole(file, layout, "its header")
    # Read as 16 bits, wider tokens would alternate with their high halves, and pass every other check.
    is_wider = len(start) >= 8 and (start >> 16).max() < 8 <= (start & 0xFFFF).max()
    if file.size % 2 or is_wider:
        raise InputError(
            f"{file.name} has no header and no .idx, and does not hold 16-bit tokens, as nanoGPT's files do. "
            "Put Megatron's .idx beside it, or save its tokens as .npy, which names their type."
        )
    return TokenLayout("<u2", 0, file.size // 2)


def _whole(file: Content, layout: TokenLayout, stated_by: str) -> TokenLayout:
    expected = layout.offset + layout.num_tokens * np.dtype(layout.dtype).itemsize
    if file.size != expected:
        raise InputError(
            f"{file.name} has {file.size:,} bytes, and {stated_by} says {expected:,}. Copy or write it again."
        )
    return layout
