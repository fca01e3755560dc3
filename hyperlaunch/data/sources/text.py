"""A file as a stream of text, however it was compressed, encoded or its lines ended."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from hyperlaunch.errors import InputError

Advance = Callable[[int], None]
"""Told how many more bytes of the file on disk have been read."""

BLOCK_BYTES = 1 << 18
_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, or the skippable one that pzstd puts first


def read_text(file: Path, advance: Advance) -> Iterator[str]:
    """Blocks of text, none empty, with no byte-order mark and `\\n` for every line end."""
    blocks = _read_bytes(file, advance)
    block = next(blocks, b"")
    # JSON's rule tells UTF-8, -16 and -32 apart by the mark or the first zero bytes. It holds for any text.
    encoding = json.detect_encoding(block)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise InputError(
                f"{file}:{line}: byte 0x{error.object[error.start]:02x} is not valid "
                f'{error.encoding.upper()}. Save the file as UTF-8, which Excel calls "CSV UTF-8".'
            ) from None
        line += text.count("\n")
        if text:
            yield text
        if not block:
            return
        block = next(blocks, b"")


def _read_bytes(file: Path, advance: Advance) -> Iterator[bytes]:
    try:
        with file.open("rb") as raw:
            magic, told = raw.peek(4), 0
            if magic.startswith(_ZSTD):
                blocks = _read_zstd(file, raw)
            else:
                stream = gzip.GzipFile(fileobj=raw) if magic.startswith(_GZIP) else raw
                blocks = iter(lambda: stream.read(BLOCK_BYTES), b"")
            for block in blocks:
                advance(raw.tell() - told)
                told = raw.tell()
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise _damaged(file, error) from None
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}. Check the file.") from None


def _read_zstd(file: Path, raw: io.BufferedReader) -> Iterator[bytes]:
    try:
        import zstandard
    except ImportError:
        raise InputError(f"{file} needs zstandard. Run: pip install 'hyperlaunch[zstd]'") from None
    # The library's stream reader takes a file that was cut short for a whole one, so follow the frames.
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame, rest = None, b""
    try:
        while compressed := rest or raw.read(BLOCK_BYTES // 16):
            frame = frame or decompressor.decompressobj()
            if block := frame.decompress(compressed):
                yield block
            frame, rest = (None, frame.unused_data) if frame.eof else (frame, b"")
    except zstandard.ZstdError as error:
        raise _damaged(file, error) from None
    if frame is not None:
        raise _damaged(file, "it ends too early")


def _damaged(file: Path, reason: object) -> InputError:
    return InputError(f"{file}: the compressed data is damaged ({reason}). Copy or compress the file again.")
