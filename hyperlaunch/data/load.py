"""A run's data: found, tokenized, checked and put in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.config.schema.layout import max_documents
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.corpus.packing import pack
from hyperlaunch.data.corpus.prepare import Corpus, Read, prepare
from hyperlaunch.data.first_release import render as first_release
from hyperlaunch.data.first_release.difference import describe_difference
from hyperlaunch.data.order import shares_of
from hyperlaunch.data.samples import PackedRows, Rows, Samples, Windows
from hyperlaunch.data.sources.files import Source, default_source, find_source
from hyperlaunch.data.sources.token_files import TokenFile, check_token_file
from hyperlaunch.data.tokenizer import Tokenizer, load_tokenizer
from hyperlaunch.data.tokenizer_files import TokenizerFiles, find_tokenizer, local_tokenizer
from hyperlaunch.errors import InputError

if TYPE_CHECKING:
    from hyperlaunch.config.schema.run import Run

_RECORDS = ("json", "parquet")


@dataclass(frozen=True)
class Data:
    """A fingerprint stands for tokens and their order, and for no path or time."""

    train: Samples
    eval: Samples | None
    packed: bool
    notes: list[str]
    fingerprint: str
    eval_fingerprint: str
    tokenizer_name: str | None
    """None, like the size, where `data.path` holds token files alone."""
    tokenizer_size: int | None
    num_documents: int
    num_tokens: int
    counted_specials: dict[int, str]
    """The special tokens that the loss counts somewhere in the training data."""
    changes_since: Callable[[str], list[str] | None]
    """Takes a checkpoint's fingerprint. Gives no sentence for this data, and None for other data.

    Where the first release made that fingerprint of the same files, it says what is rendered differently now.
    """


def check_sources(run: "Run") -> None:
    """Refuse what can be refused without reading a file."""
    find_sources(run)


def is_packed(run: "Run") -> bool:
    """Whether batches carry positions. It reads no file."""
    train, held_out = find_sources(run)
    return _is_packed(run, [*train, *held_out])


def load_data(
    run: "Run",
    pretrained_dir: Path | None,
    vocab_size: int | None,
    show_progress: bool = False,
    training: bool = True,
) -> Data:
    """Builds what the cache lacks under a file lock, so every rank may call it at once.

    Without `training`, the files of `data.path` need not exist, and `train` is empty.
    """
    config, seq_len = run.data, run.train.seq_len
    train, held_out = find_sources(run, training)
    packed = _is_packed(run, [*train, *held_out])
    loader = _Loader(run, pretrained_dir, vocab_size, show_progress)
    if training and not config.path:
        loader.notes.append("data.path is not set: training on the text of Python's standard library.")
    if shared := {f for s in train for f in s.files} & {f for s in held_out for f in s.files}:
        loader.notes.append(f"{min(shared)} is in data.path and data.eval_path, so it is not held out.")

    samples, fingerprint = loader.training_samples(train, packed)
    corpora, token_files = list(loader.corpora), list(loader.token_files)
    loader.digests.clear()
    parts = [loader.parts("data.eval_path", source) for source in held_out]

    def changes_since(stored: str) -> list[str] | None:
        if stored == fingerprint:
            return []
        earlier = _FirstReleaseLoader(run, pretrained_dir, None, show_progress)
        try:
            if earlier.training_samples(train, packed)[1] != stored:
                return None
        except InputError:  # That release could not read these files, so it trained on others.
            return None
        pairs = [
            (old, new) for old, new in zip(earlier.corpora, corpora, strict=True) if old.digest != new.digest
        ]
        return [
            *(describe_difference(old, earlier.tokenizer, new, loader.tokenizer) for old, new in pairs),
            "Training goes on with the corrected data, at the same count of samples. Sequences may be "
            "packed and shuffled anew, so the current epoch may repeat or skip some.",
        ]

    return Data(
        train=samples,
        eval=Samples(parts, seq_len, packed=packed, endless=False) if parts else None,
        packed=packed,
        notes=list(dict.fromkeys(loader.notes)),
        fingerprint=fingerprint,
        eval_fingerprint=digest_of(loader.digests),
        tokenizer_name=loader.tokenizer_name if corpora else None,
        tokenizer_size=corpora[0].tokenizer_size if corpora else None,
        num_documents=sum(corpus.num_documents for corpus in corpora) + len(token_files),
        num_tokens=sum(each.num_tokens for each in (*corpora, *token_files)),
        counted_specials={index: text for each in corpora for text, index in each.counted_specials.items()},
        changes_since=changes_since,
    )


def find_sources(run: "Run", training: bool = True) -> tuple[list[Source], list[Source]]:
    """The sources to train on, and those to evaluate on."""
    config = run.data
    train = []
    if training:
        train = [find_source("data.path", entry) for entry in config.path] or [default_source()]
    held_out = [find_source("data.eval_path", entry) for entry in config.eval_path]
    is_local = config.tokenizer not in (None, "bytes") and local_tokenizer(str(config.tokenizer))
    if is_local and config.tokenizer_revision:
        raise InputError(
            f"data.tokenizer={config.tokenizer} is a folder or file, which has no revisions. "
            "Use data.tokenizer_revision=null."
        )
    if config.chat_template and not Path(config.chat_template).is_file():
        raise InputError(f"data.chat_template: {config.chat_template} is not a file. Name a Jinja file.")
    has_records = any(source.of_format(*_RECORDS) for source in (*train, *held_out))
    if training and config.fields != FieldsConfig() and not has_records:
        raise InputError("data.fields has no effect: data.path names no JSON or Parquet file. Remove it.")
    return train, held_out


def _is_packed(run: "Run", sources: Sequence[Source]) -> bool:
    return run.data.pack and any(s.of_format(*_RECORDS) or _files_are_documents(run, s) for s in sources)


def _files_are_documents(run: "Run", source: Source) -> bool:
    """Else its text files are one stream, and attention needs no mask."""
    tokenizer = run.data.tokenizer or run.model.pretrained or "bytes"
    return run.data.pack and tokenizer != "bytes" and len(source.of_format("text")) > 1


class _Loader:
    """Turns sources into rows, and collects what the user should hear of it."""

    read: Read | None = None

    def __init__(self, run: "Run", pretrained_dir: Path | None, vocab_size: int | None, shown: bool) -> None:
        self.run, self.pretrained_dir, self.vocab_size, self.shown = run, pretrained_dir, vocab_size, shown
        self.seq_len = run.train.seq_len
        self.notes: list[str] = []
        self.digests: list[object] = []
        self.corpora: list[Corpus] = []
        self.token_files: list[TokenFile] = []

    @cached_property
    def tokenizer_files(self) -> TokenizerFiles:
        files = find_tokenizer(self.run.data, self.pretrained_dir)
        if self.pretrained_dir and files.main is None and self.run.data.tokenizer is None:
            self.notes.append(f"{self.pretrained_dir} has no tokenizer: text is read as bytes.")
        return files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_files)

    @property
    def tokenizer_name(self) -> str:
        if self.tokenizer_files.main is None:
            return "bytes"
        return self.run.data.tokenizer or self.run.model.pretrained or str(self.pretrained_dir)

    def training_samples(self, sources: Sequence[Source], packed: bool) -> tuple[Samples, str]:
        """With their fingerprint."""
        weights, seed = self.run.data.weights, self.run.run.seed if self.run.data.shuffle else None
        parts = [self.parts("data.path", source) for source in sources]
        fingerprint = digest_of(self.digests, self.seq_len, seed, str(shares_of(weights or [1])))
        return Samples(
            parts, self.seq_len, packed=packed, endless=True, seed=seed, weights=weights
        ), fingerprint

    def parts(self, key: str, source: Source) -> list[Rows]:
        num_notes = len(self.notes)
        parts = [self._windows(check_token_file(f, self.shown)) for f in source.of_format("tokens")]
        if files := source.of_format("text"):
            corpus, apart = self._corpus(source, files), _files_are_documents(self.run, source)
            parts.append(self._packed(source, corpus) if apart else self._windows(corpus, source.name))
        if files := source.of_format(*_RECORDS):
            parts.append(self._packed(source, self._corpus(source, files)))
        if not any(part.num_rows for part in parts):
            reasons = " ".join(self.notes[num_notes:]) or "It is empty. Add data, or remove it."
            raise InputError(f"{key}: {source.name} gives no sample. {reasons}")
        if source.skipped:
            self.notes.append(
                f"{source.name}: skipped {_count(len(source.skipped), 'file')} with an unknown ending, "
                f"such as {source.skipped[0].name}."
            )
        self.digests.append([part.num_rows for part in parts])
        return parts

    def _corpus(self, source: Source, files: Sequence[Path]) -> Corpus:
        corpus = prepare(
            files, self.run.data, self.tokenizer_files, lambda: self.tokenizer, self.shown, self.read
        )
        self.corpora.append(corpus)
        self.notes += corpus.notes()
        if self.tokenizer_files.main and not corpus.closed:
            self.notes.append(
                f"{self.tokenizer_files.main} names no end token, so documents end without one. "
                "Set eos_token in a tokenizer_config.json beside it."
            )
        for name in corpus.absent_fields:
            self.notes.append(f"data.fields names {name}, and no record of {source.name} has that field.")
        return corpus

    def _windows(self, stream: Corpus | TokenFile, name: str = "") -> Rows:
        self._check_vocabulary(stream)
        self.digests.append(stream.digest)
        if isinstance(stream, TokenFile):
            self.token_files.append(stream)
            name, rows = str(stream.file), Windows(stream.read, stream.num_tokens, self.seq_len)
        else:
            tokens = cache(lambda: stream.open("tokens"))
            rows = Windows(lambda at, count: tokens()[at : at + count], stream.num_tokens, self.seq_len)
        unused = stream.num_tokens - 1 - rows.num_rows * self.seq_len
        if stream.num_tokens and not rows.num_rows:
            self.notes.append(
                f"{name} has {_count(stream.num_tokens, 'token')}, and a sequence needs {self.seq_len + 1}. "
                "Add data, or lower train.seq_len."
            )
        elif unused > stream.num_tokens // 20:
            self.notes.append(
                f"{name}: the last {unused:,} of {stream.num_tokens:,} tokens are too few for a sequence."
            )
        return rows

    def _packed(self, source: Source, corpus: Corpus) -> Rows:
        self._check_vocabulary(corpus)
        # Padding counts as a document.
        most = max(max_documents(self.seq_len) - 1, 1) if self.run.data.pack else 1
        packing = pack(corpus, self.seq_len, most)
        self.digests.append([corpus.digest, most])
        limit, fix = f"train.seq_len={self.seq_len}", f" train.seq_len={packing.longest} holds them all."
        for loss, what, advice in (
            ("empty", "dropped for having no counted token", ""),
            ("late", f"dropped for having no counted token within {limit}", fix),
            ("cut", f"cut short at {limit}", fix),
        ):
            if loss in packing.losses:
                count, first = packing.losses[loss]
                self.notes.append(
                    f"{count:,} of {_count(corpus.num_documents, 'sample')} {what}, "
                    f"the first at {corpus.place(first)}.{advice}"
                )
        padding = 1 - packing.num_places / max(packing.num_rows * self.seq_len, 1)
        if packing.num_rows >= 16 and padding > 0.5:
            self.notes.append(
                f"{source.name}: {padding:.0%} of each sequence is padding, as it takes at most "
                f"{_count(most, 'document')}. A lower train.seq_len wastes less."
            )
        return PackedRows(corpus, packing)

    def _check_vocabulary(self, stream: Corpus | TokenFile) -> None:
        if self.vocab_size is None or stream.largest_token < self.vocab_size:
            return
        if isinstance(stream, TokenFile):
            where, fix = f"{stream.file}, index {stream.largest_at}", "Tokenize with the model's tokenizer"
        else:
            where, fix = (
                stream.place(stream.document_at(stream.largest_at)),
                "Set data.tokenizer to the model's",
            )
        raise InputError(
            f"{where}: token {stream.largest_token} is beyond the model's vocabulary of {self.vocab_size}. "
            f"{fix}, or use a model with a vocabulary of {stream.largest_token + 1} or more."
        )


class _FirstReleaseLoader(_Loader):
    read = staticmethod(first_release.read_passages)

    @cached_property
    def tokenizer_files(self) -> TokenizerFiles:
        files = find_tokenizer(self.run.data, self.pretrained_dir)
        return first_release.Files(files.main, files.template)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return first_release.load_tokenizer(self.tokenizer_files)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
