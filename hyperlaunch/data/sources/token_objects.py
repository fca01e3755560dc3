"""Token files at a URL. Each row is fetched by its range of bytes, and nothing is kept on disk.

The order is shuffled over the rows of all files, so neighbouring rows lie in different files, and a copy of a
file would serve one row in a long while. A start reads only each file's head.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.data.cache import cached, digest_of
from hyperlaunch.data.sources.objects import Object, concurrently, indexes_of
from hyperlaunch.data.sources.token_files import HEAD_TOKENS, TokenFile, check_tokens, outline_of, scan_tokens
from hyperlaunch.data.sources.token_headers import Content, read_layout
from hyperlaunch.errors import InputError

_HEAD_BYTES = 1024 + 8 * HEAD_TOKENS  # One request has the header and the head, whatever their type.
_MOST_SCANNED_BYTES = 32 * 2**20


@dataclass
class TokenObject(TokenFile):
    """Unless it `is_scanned`, its digest stands for its version, and its largest token is its head's."""

    object: Object
    is_scanned: bool
    vocab_size: int | None

    def read(self, start: int, count: int) -> np.ndarray:
        return read_spans([Span(self, start, count)])[0]


class Span(NamedTuple):
    file: TokenObject
    start: int
    num_tokens: int


def check_token_objects(
    objects: Sequence[Object], is_held_out: bool, vocab_size: int | None
) -> list[TokenObject]:
    """Held-out files that are small are read whole, so that their evaluations compare with a disk's."""
    if not objects:
        return []
    pairs = list(zip(objects, indexes_of(objects), strict=True))
    whole = is_held_out and sum(each.stored.size for each in objects) <= _MOST_SCANNED_BYTES

    def look(pair: tuple[Object, Object | None], seconds: float | None) -> dict[str, Any]:
        tokens, index = pair
        content = _content(tokens, seconds)
        layout = read_layout(content, _content(index, seconds) if index else None)
        is_scanned = whole or layout.num_tokens <= HEAD_TOKENS
        facts = scan_tokens(content, layout if is_scanned else layout._replace(num_tokens=HEAD_TOKENS))
        facts["outline"] = outline_of(content, layout)
        if not is_scanned:
            facts["digest"] = digest_of(tokens.key, layout)
        return facts | layout._asdict() | {"is_scanned": is_scanned}

    def build(_folder: Path) -> dict[str, Any]:
        return {"files": concurrently(look, pairs)}

    key = [[[tokens.key, index and index.key] for tokens, index in pairs], whole]
    return [
        TokenObject(each.url.text, None, object=each, vocab_size=vocab_size, **facts)
        for each, facts in zip(objects, cached("token_objects", key, build)[1]["files"], strict=True)
    ]


def read_spans(spans: Sequence[Span]) -> list[np.ndarray]:
    """All at once, with one request for those that adjoin. No token of another version is returned."""
    joined: list[Span] = []
    joined_at = {}
    for at in sorted(range(len(spans)), key=lambda at: (id(spans[at].file), spans[at].start)):
        file, start, count = spans[at]
        if joined and (last := joined[-1]).file is file and start <= last.start + last.num_tokens:
            joined[-1] = last._replace(num_tokens=max(last.num_tokens, start + count - last.start))
        else:
            joined.append(spans[at])
        joined_at[at] = len(joined) - 1

    contents = concurrently(_fetch, joined)
    objects = list({span.file.object for span in spans})
    unchanged = concurrently(lambda each, seconds: each.waiting(seconds).is_unchanged(), objects)
    if not all(unchanged):
        raise _changed(objects[unchanged.index(False)])

    arrays = [np.frombuffer(content, span.file.dtype) for span, content in zip(joined, contents, strict=True)]
    for (file, start, _), tokens in zip(joined, arrays, strict=True):
        check_tokens(file.file, tokens, start, file.vocab_size)
    firsts = [span.start - joined[joined_at[at]].start for at, span in enumerate(spans)]
    return [arrays[joined_at[at]][firsts[at] :][: span.num_tokens] for at, span in enumerate(spans)]


def _fetch(span: Span, seconds: float | None) -> bytes:
    file, width = span.file, np.dtype(span.file.dtype).itemsize
    return _read(file.object.waiting(seconds), file.offset + span.start * width, span.num_tokens * width)


def _content(listed: Object, seconds: float | None) -> Content:
    asked, size = listed.waiting(seconds), listed.stored.size
    head = _read(asked, 0, min(size, _HEAD_BYTES))

    def read(start: int, count: int) -> bytes:
        end = min(start + count, size)
        return head[start:end] if end <= len(head) else _read(asked, start, end - start)

    return Content(listed.url.text, size, read)


def _read(listed: Object, start: int, count: int) -> bytes:
    if count <= 0:
        return b""
    try:
        content = listed.url.read(start, start + count)
    except (FileNotFoundError, InputError):  # A range beyond the end is refused.
        if listed.is_unchanged():
            raise
        raise _changed(listed) from None
    if len(content) == count:
        return content
    if not listed.is_unchanged():
        raise _changed(listed)
    raise InputError(f"{listed.url}: its server does not give parts of a file. Download it, and name that.")


def _changed(listed: Object) -> InputError:
    return InputError(
        f"{listed.url} was changed or removed during the run. Put it back and launch again to resume, or add "
        "checkpoint.allow_changes=true to go on with other tokens."
    )
