"""Files of tokens. They are read where they lie, after one pass that checks them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hyperlaunch.data.cache import cached, stamp
from hyperlaunch.data.progress import progress
from hyperlaunch.data.sources.token_headers import read_layout
from hyperlaunch.errors import InputError

_BLOCK_TOKENS = 1 << 20


@dataclass
class TokenFile:
    file: Path
    checked: Any  # the file's stamp at a time when it held these tokens
    dtype: str
    offset: int
    digest: str
    num_tokens: int
    largest_token: int
    largest_at: int

    def read(self, start: int, count: int) -> np.ndarray:
        """Not from a map, which ends the process by a signal when its file is cut short."""
        dtype = np.dtype(self.dtype)
        try:
            tokens = np.fromfile(self.file, dtype, count, offset=self.offset + start * dtype.itemsize)
            if stamp([self.file]) == self.checked:
                return tokens
            # A backup or a new link changes the stamp too, so the content decides.
            now = check_token_file(self.file, show_progress=False)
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
    def scan(folder: Path) -> dict[str, Any]:
        dtype, offset, num_tokens = layout
        num_bytes = num_tokens * np.dtype(dtype).itemsize
        digest, largest = hashlib.sha256(), (0, 0)
        with progress("Checking tokens", num_bytes, show_progress) as advance, file.open("rb") as raw:
            # Read and not mapped, so that the pass leaves nothing in this process's memory.
            raw.seek(offset)
            for at in range(0, num_tokens, _BLOCK_TOKENS):
                block = np.fromfile(raw, dtype, min(_BLOCK_TOKENS, num_tokens - at))
                for index in (int(block.argmin()), int(block.argmax())):
                    if not 0 <= int(block[index]) < 1 << 32:
                        raise InputError(
                            f"{file}: index {at + index} holds {block[index]}, which is no token. "
                            "Store the tokens alone, from 0 up, in a type that is wide enough."
                        )
                if block[index] > largest[0]:
                    largest = (int(block[index]), at + index)
                digest.update(block.astype("<u4").data)
                advance(block.nbytes)
        return {
            "digest": digest.hexdigest(),
            "largest_token": largest[0],
            "largest_at": largest[1],
        }

    checked, layout = stamp([file]), read_layout(file)
    _, facts = cached("token_files", [checked, layout], scan)
    return TokenFile(file, checked, **layout._asdict(), **facts)
