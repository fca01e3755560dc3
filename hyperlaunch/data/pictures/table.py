"""Check each picture of a corpus, write its tokens into the text, and note where it is to be found.

pictures          a `PICTURE` for each, in the order of their tokens
picture_sources   a file's path, or the bytes of a picture that lay in its record or on a server
picture_starts    for each, the place of its first feature among the corpus's tokens
"""

import hashlib
import os
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.data.chat.render import Span
from hyperlaunch.data.corpus.passages import Passage
from hyperlaunch.data.pictures.decode import Source, Url, checksum, decode, name_of, read_bytes, source_of
from hyperlaunch.data.pictures.processor import Expansion, ProcessorSpec, load_processor
from hyperlaunch.data.pictures.workers import WORKER_DIED, num_workers, start_workers
from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.sources.formats import place
from hyperlaunch.errors import HyperlaunchError, InputError

PICTURE = np.dtype(
    [
        *(("checksum", "V16"), ("offset", "<i8"), ("size", "<i8"), ("is_path", "?")),
        *(("width", "<u4"), ("height", "<u4"), ("num_features", "<u4"), ("num_columns", "<u4")),
        *(("file", "<u4"), ("line", "<u4")),
    ]
)
_BLOCK = 1 << 16  # tokens or pictures that are read at once
_AHEAD = 8  # pictures for each worker
_MOST_WAITING = 1024  # passages behind a picture that is not yet decoded

Numbered = tuple[int, Passage]  # with the index of its file


class _Checked(NamedTuple):
    checksum: bytes
    size: tuple[int, int]
    expansion: Expansion
    downloaded: bytes | None
    stamp: bytes  # of its file, before that was read


def _check(spec: ProcessorSpec, source: Source, count: int) -> _Checked:
    """Runs in a worker. Only decoding all of a file shows that it is whole."""
    stamp = _stamp(source) if isinstance(source, Path) else b""
    content = read_bytes(source)
    size = decode(content, spec.max_pixels, name_of(source)).size
    expansion = load_processor(spec).expansion(*size, count)
    return _Checked(checksum(content), size, expansion, content if isinstance(source, Url) else None, stamp)


class PictureWriter(ExitStack):
    """Passages go through `expanded`, and `finish` follows once their tokens are written."""

    def __init__(self, spec: ProcessorSpec, may_fetch: bool, files: Sequence[Path], folder: Path) -> None:
        super().__init__()
        self._spec, self._may_fetch, self._files, self._folder = spec, may_fetch, files, folder
        self._processor, self._num_workers = load_processor(spec), num_workers()
        self._pool: ProcessPoolExecutor = start_workers(self._num_workers)
        self.callback(self._pool.shutdown, cancel_futures=True)
        self._table = self.enter_context((folder / "pictures").open("wb"))
        self._sources = self.enter_context((folder / "picture_sources").open("wb"))
        self._digest, self._stamps, self._count = hashlib.sha256(), hashlib.sha256(), 0
        # Several documents of one record, such as those of a pair, share their pictures.
        self._asked: dict[tuple[Source, int], Future[_Checked]] = {}
        self._stored: dict[bytes, tuple[int, int, bool]] = {}

    def expanded(self, passages: Iterator[Numbered]) -> Iterator[Numbered]:
        try:
            yield from self._in_order(passages)
        except BrokenExecutor:
            raise HyperlaunchError(WORKER_DIED) from None

    def _in_order(self, passages: Iterator[Numbered]) -> Iterator[Numbered]:
        waiting: deque[tuple[Numbered, list[tuple[Source, Future[_Checked]]]]] = deque()
        num_asked = 0
        for numbered in passages:
            waiting.append((numbered, self._ask(*numbered)))
            num_asked += len(waiting[-1][1])
            while num_asked > _AHEAD * self._num_workers or len(waiting) > _MOST_WAITING:
                num_asked -= len(waiting[0][1])
                yield self._expand(*waiting.popleft())
        while waiting:
            yield self._expand(*waiting.popleft())

    def finish(self, dtype: str) -> dict[str, Any]:
        """Returns the fields of a `Corpus`."""
        self.close()
        if self._stamps.hexdigest() != stamp_of_files(self._folder):
            raise InputError(
                f"A picture of {self._files[0]} changed while they were read. Start again when all are "
                "complete."
            )
        counts = (
            int(count)
            for block in _blocks(self._folder / "pictures", PICTURE)
            for count in block["num_features"]
        )
        num_found = num_due = base = 0  # features so far, those before the next picture, and tokens so far
        with (self._folder / "picture_starts").open("wb") as starts:
            for tokens in _blocks(self._folder / "tokens", np.dtype(dtype)):
                places = (base + np.flatnonzero(tokens == self._processor.feature_id)).astype("<i8")
                while num_due < num_found + len(places) and (count := next(counts, 0)):
                    starts.write(places[num_due - num_found].tobytes())
                    num_due += count
                num_found, base = num_found + len(places), base + len(tokens)
        if num_found != num_due + sum(counts):
            raise InputError(
                f"The tokenizer does not read {self._processor.feature_token} as token "
                f"{self._processor.feature_id}, which the model takes for a picture. Use data.tokenizer=null."
            )
        return {
            "num_pictures": self._count,
            "feature_id": self._processor.feature_id,
            "pictures_digest": self._digest.hexdigest(),
            "pictures_stamp": self._stamps.hexdigest(),
        }

    def _ask(self, file: int, passage: Passage) -> list[tuple[Source, Future[_Checked]]]:
        if not passage.continues_record:
            self._asked = {}
        try:
            sources = [source_of(given, self._files[file].absolute().parent) for given in passage.pictures]
            count = 2 if len(sources) > 1 and self._processor.shrinks_several else 1
            for source in sources:
                if isinstance(source, Url) and not self._may_fetch:
                    raise BadRecord(
                        f"{name_of(source)} lies on a server. Download it, or allow that with "
                        "data.fetch_urls=true."
                    )
                if (source, count) not in self._asked:
                    self._asked[source, count] = self._pool.submit(_check, self._spec, source, count)
        except BadRecord as error:
            raise InputError(f"{place(self._files[file], passage.line)}: {error}") from None
        return [(source, self._asked[source, count]) for source in sources]

    def _expand(self, numbered: Numbered, asked: list[tuple[Source, Future[_Checked]]]) -> Numbered:
        (file, passage), processor = numbered, self._processor
        try:
            checked = [future.result() for _, future in asked]
            if checked:
                passage = with_expansions(passage, processor.placeholder, [x.expansion.text for x in checked])
            found = passage.text.count(processor.feature_token)
            found += 0 if passage.ids is None else int((passage.ids == processor.feature_id).sum())
            if found != sum(each.expansion.num_features for each in checked):
                raise BadRecord(f"{processor.feature_token} stands for no picture. Remove it from the text.")
        except BadRecord as error:
            raise InputError(f"{place(self._files[file], passage.line)}: {error}") from None
        if not passage.continues_record:
            self._stored = {}
        for (source, _), each in zip(asked, checked, strict=True):
            row = (
                each.checksum,
                *self._store(source, each),
                *each.size,
                *each.expansion[1:],
                file,
                passage.line,
            )
            self._table.write(np.array(row, PICTURE).tobytes())
            self._digest.update(each.checksum)
            self._stamps.update(each.stamp)
            self._count += 1
        return file, passage

    def _store(self, source: Source, checked: _Checked) -> tuple[int, int, bool]:
        if isinstance(source, Path) or checked.checksum not in self._stored:
            content = source if isinstance(source, bytes) else checked.downloaded or os.fsencode(source)
            self._stored[checked.checksum] = self._sources.tell(), len(content), isinstance(source, Path)
            self._sources.write(content)
        return self._stored[checked.checksum]


def with_expansions(passage: Passage, placeholder: str, expansions: list[str]) -> Passage:
    """Each placeholder becomes its picture's tokens, which the loss never counts."""
    between = passage.text.split(placeholder)
    counted = [(0, len(passage.text))] if passage.counted is None else list(passage.counted)
    ends = [stop for _, stop in counted]
    pieces: list[str] = []
    spans: list[Span] = []
    old = new = 0  # where the stretch of text begins, without the expansions and with them
    for text, expansion in zip(between, [*expansions, ""], strict=True):
        for start, stop in counted[bisect_left(ends, old) : bisect_left(ends, old + len(text)) + 1]:
            start, stop = max(start, old), min(stop, old + len(text))
            if start < stop:
                spans.append((start - old + new, stop - old + new))
        pieces += [text, expansion]
        old, new = old + len(text) + len(placeholder), new + len(text) + len(expansion)
    return passage._replace(text="".join(pieces), counted=spans, pictures=())


def stamp_of_files(folder: Path) -> str:
    """Differs after a write to any file that the table names. Only their times are read."""
    digest = hashlib.sha256()
    with (folder / "picture_sources").open("rb") as sources:
        for block in _blocks(folder / "pictures", PICTURE):
            for offset, size in block[block["is_path"]][["offset", "size"]].tolist():
                sources.seek(offset)
                digest.update(_stamp(sources.read(size)))
    return digest.hexdigest()


def _stamp(file: Path | bytes) -> bytes:
    try:
        stat = os.stat(file)
    except (OSError, ValueError):
        return b"gone"
    return repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode()


def _blocks(file: Path, dtype: np.dtype) -> Iterator[Any]:
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK * dtype.itemsize):
            yield np.frombuffer(block, dtype)
