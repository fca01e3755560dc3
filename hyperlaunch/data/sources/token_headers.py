"""Where the tokens lie in each kind of token file: NumPy's, Megatron's and nanoGPT's."""

import struct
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


class TokenLayout(NamedTuple):
    dtype: str
    offset: int
    num_tokens: int


def read_layout(file: Path) -> TokenLayout:
    if format_of(file) == "npy":
        return _numpy_layout(file)
    try:
        if file.with_suffix(".idx").exists():
            return _megatron_layout(file, file.with_suffix(".idx"))
        return _nanogpt_layout(file)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check the file.") from None


def _numpy_layout(file: Path) -> TokenLayout:
    try:
        tokens = np.lib.format.open_memmap(file, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{file} is not a whole .npy array ({error}). Write it with numpy.save.") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise InputError(
            f"{file} holds {tokens.dtype} of shape {list(tokens.shape)}. Save integers in one dimension."
        )
    return TokenLayout(tokens.dtype.str, tokens.offset, len(tokens))


def _megatron_layout(file: Path, index: Path) -> TokenLayout:
    """The sequences lie one after another, so the last one's place and length give the number of tokens."""
    with index.open("rb") as raw:
        try:
            mark, version, code, count, _ = _INDEX_HEADER.unpack(raw.read(_INDEX_HEADER.size))
            if mark != _INDEX_MARK or version != 1:
                raise ValueError
            dtype, length, start = _INDEX_TYPES[code], 0, 0
            if (
                count
            ):  # The header is followed by each one's length as int32, then by its first byte as int64.
                raw.seek(_INDEX_HEADER.size + 4 * (count - 1))
                (length,) = struct.unpack("<i", raw.read(4))
                raw.seek(_INDEX_HEADER.size + 4 * count + 8 * (count - 1))
                (start,) = struct.unpack("<q", raw.read(8))
        except (struct.error, ValueError, KeyError):
            raise InputError(
                f"{index} is not a whole index of tokens, as Megatron's preprocess_data.py writes it. "
                "Copy or write it again."
            ) from None
    return _whole(file, TokenLayout(dtype, 0, start // np.dtype(dtype).itemsize + length), index.name)


def _nanogpt_layout(file: Path) -> TokenLayout:
    size, start = file.stat().st_size, np.fromfile(file, "<u4", 256)
    if len(start) >= 3 and int(start[0]) in _SHARD_TYPES:
        layout = TokenLayout(_SHARD_TYPES[int(start[0])], _SHARD_HEADER_BYTES, int(start[2]))
        return _whole(file, layout, "its header")
    # Read as 16 bits, wider tokens would alternate with their high halves, and pass every other check.
    is_wider = len(start) >= 8 and (start >> 16).max() < 8 <= (start & 0xFFFF).max()
    if size % 2 or is_wider:
        raise InputError(
            f"{file} has no header and no .idx, and does not hold 16-bit tokens, as nanoGPT's files do. "
            "Put Megatron's .idx beside it, or save its tokens as .npy, which names their type."
        )
    return TokenLayout("<u2", 0, size // 2)


def _whole(file: Path, layout: TokenLayout, stated_by: str) -> TokenLayout:
    size, expected = file.stat().st_size, layout.offset + layout.num_tokens * np.dtype(layout.dtype).itemsize
    if size != expected:
        raise InputError(
            f"{file} has {size:,} bytes, and {stated_by} says {expected:,}. Copy or write it again."
        )
    return layout
