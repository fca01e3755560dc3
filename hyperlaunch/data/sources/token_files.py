"""Files of tokens. They are read where they lie, after one pass that checks them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hyperlaunch.data.cache import cached, digest_of, stamp
from hyperlaunch.data.progress import progress
from hyperlaunch.data.sources.text import Advance
from hyperlaunch.data.sources.token_headers import Content, TokenLayout, read_layout
from hyperlaunch.errors import InputError

_BLOCK_TOKENS = 1 << 20
HEAD_TOKENS = 2048
"""Checkpoints store fingerprints that depend on it."""


@dataclass
class TokenFile:
    file: str
    checked: Any  # the file's stamp at a time when it held these tokens
    dtype: str
    offset: int
    digest: str
    outline: str  # of its length and its head, which cost little to read wherever it lies
    num_tokens: int
    largest_token: int
    largest_at: int

    def read(self, start: int, count: int) -> np.ndarray:
        """Not from a map, which ends the process by a signal when its file is cut short."""
        dtype = np.dtype(self.dtype)
        try:
            tokens = np.fromfile(self.file, dtype, count, offset=self.offset + start * dtype.itemsize)
            if stamp([Path(self.file)]) == self.checked:
                return tokens
            # A backup or a new link changes the stamp too, so the content decides.
            now = check_token_file(Path(self.file), show_progress=False)
        except (OSError, ValueError, InputError):
            now = None
        if now is None or now.digest != self.digest:
            raise InputError(
                f"{self.file} was changed or removed during the run. Put it back and launch again to "
                "resume, or add checkpoint.allow_changes=true to go on with other tokens."
            )
        self.checked, self.dtype, self.offset = now.checked, now.dtype, now.offset
        return self.read(start, count)


def check_token_file(file: Path, show_progress: bool) -> TokenFile:
    def scan(_folder: Path) -> dict[str, Any]:
        with progress("Checking tokens", content.size, show_progress) as advance:
            return scan_tokens(content, layout, advance)

    checked, index = stamp([file]), file.with_suffix(".idx")
    try:
        content = _content(file)
        layout = read_layout(content, _content(index) if index.exists() else None)
        outline = outline_of(content, layout)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check the file.") from None
    _, facts = cached("token_files", [checked, layout], scan)
    return TokenFile(str(file), checked, outline=outline, **layout._asdict(), **facts)


def scan_tokens(file: Content, layout: TokenLayout, advance: Advance = lambda count: None) -> dict[str, Any]:
    """The fields of a `TokenFile` that take a pass over its tokens."""
    digest, largest, width = hashlib.sha256(), (0, 0), np.dtype(layout.dtype).itemsize
    for at in range(0, layout.num_tokens, _BLOCK_TOKENS):
        count = min(_BLOCK_TOKENS, layout.num_tokens - at)
        block = np.frombuffer(file.read(layout.offset + at * width, count * width), layout.dtype)
        check_tokens(file.name, block, at)
        if block[index := int(block.argmax())] > largest[0]:
            largest = (int(block[index]), at + index)
        digest.update(block.astype("<u4").data)
        advance(block.nbytes)
    return {"digest": digest.hexdigest(), "largest_token": largest[0], "largest_at": largest[1]}


def outline_of(file: Content, layout: TokenLayout) -> str:
    """For a file that is all head, its digest."""
    head = scan_tokens(file, layout._replace(num_tokens=min(layout.num_tokens, HEAD_TOKENS)))["digest"]
    return head if layout.num_tokens <= HEAD_TOKENS else digest_of(head, layout.num_tokens)


def check_tokens(name: str, tokens: np.ndarray, start: int, vocab_size: int | None = None) -> None:
    """`start` is their index in the file."""
    for index in (int(tokens.argmin()), int(tokens.argmax())):
        if not 0 <= int(tokens[index]) < 1 << 32:
            raise InputError(
                f"{name}: index {start + index} holds {tokens[index]}, which is no token. "
                "Store the tokens alone, from 0 up, in a type that is wide enough."
            )
    if vocab_size is not None and int(tokens[index]) >= vocab_size:
        raise beyond_vocabulary(f"{name}, index {start + index}", int(tokens[index]), vocab_size)


def beyond_vocabulary(where: str, token: int, vocab_size: int, is_text: bool = False) -> InputError:
    fix = "Set data.tokenizer to the model's" if is_text else "Tokenize with the model's tokenizer"
    return InputError(
        f"{where}: token {token} is beyond the model's vocabulary of {vocab_size}. "
        f"{fix}, or use a model with a vocabulary of {token + 1} or more."
    )


def _content(file: Path) -> Content:
    def read(start: int, count: int) -> bytes:
        """Not from a map, so that a pass leaves nothing in this process's memory."""
        with file.open("rb") as raw:
            raw.seek(start)
            return raw.read(count)

    return Content(str(file), file.stat().st_size, read)
