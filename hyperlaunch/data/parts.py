"""From a source to rows of `seq_len` tokens, with what the user should hear of the way there."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from hyperlaunch.config.job import Sharing
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.layout import max_documents, max_pairs
from hyperlaunch.data.corpus.holdout import Holdout, Selection
from hyperlaunch.data.corpus.packing import Packing, Rules, pack
from hyperlaunch.data.corpus.pair_passages import read_pairs
from hyperlaunch.data.corpus.prepare import Corpus, Read, prepare
from hyperlaunch.data.pairs import PairSamples
from hyperlaunch.data.pictures.processor import ProcessorSpec
from hyperlaunch.data.records.media import PICTURE_ENDINGS
from hyperlaunch.data.samples import FetchedWindows, PackedRows, Rows, Samples, Windows
from hyperlaunch.data.sources.files import Source
from hyperlaunch.data.sources.formats import RECORDS, TOKENS, format_of
from hyperlaunch.data.sources.token_files import TokenFile, beyond_vocabulary, check_token_file
from hyperlaunch.data.sources.token_objects import TokenObject, check_token_objects
from hyperlaunch.data.tokenizer import Tokenizer, load_tokenizer
from hyperlaunch.data.tokenizer_files import TokenizerFiles, check_reads_bytes, find_tokenizer
from hyperlaunch.errors import InputError

_LEAST_SAVING = 0.1
"""Records share their prefixes only if that spares this share of the tokens. Trees need slower attention."""


@dataclass(frozen=True)
class Part:
    """The rows of one token file, of a source's text files, or of its records."""

    rows: Rows
    identity: object
    """It changes when any of the tokens does."""
    num_documents: int
    num_tokens: int
    corpus: Corpus | None
    num_places: int = 0
    num_shared: int = 0
    """As in `Packing`."""
    shares_prefixes: bool = False
    """Whether its rows follow from `data.share_prefixes`. A pair shares its prompt in any case."""
    outline: object = None
    """For a token file, what the fingerprint has in place of `identity`, since it is known without a pass."""
    url: str | None = None
    """That of a token file whose `identity` stands for its version there, and not for its tokens."""


@dataclass
class PartBuilder:
    """`notes` collects what is said of all the sources that it is given."""

    config: DataConfig
    seq_len: int
    pretrained_dir: Path | None
    vocab_size: int | None
    show_progress: bool
    sharing: Sharing = field(default_factory=Sharing)
    notes: list[str] = field(default_factory=list)

    read: ClassVar[Read | None] = None
    samples: ClassVar[type[Samples]] = Samples
    in_pairs: ClassVar[bool] = False
    is_always_trees: ClassVar[bool] = False
    is_always_packed: ClassVar[bool] = False  # Batches carry positions even with one sample in a row.
    mixes_records: ClassVar[bool] = False  # before they are packed, unless data.shuffle is off

    @cached_property
    def tokenizer_files(self) -> TokenizerFiles:
        return find_tokenizer(self.config, self.pretrained_dir)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_files)

    @cached_property
    def processor(self) -> ProcessorSpec | None:
        if not self.config.pictures or self.pretrained_dir is None:
            return None
        return ProcessorSpec.of(self.config, self.pretrained_dir)

    def parts(
        self, source: Source, files_are_documents: bool, holdout: Holdout | None = None
    ) -> tuple[list[Part], list[Part]]:
        """The source's parts, and those that `holdout` takes out of them."""
        num_notes, kept, held_out = len(self.notes), [], []
        for content, is_stream in self._contents(source, files_are_documents):
            self._check_vocabulary(content)
            name = content.file if isinstance(content, TokenFile) else source.name
            if is_stream or isinstance(content, TokenFile):
                tokens = range(content.num_tokens)
                if holdout:
                    tokens, end = holdout.divide_stream(content.num_tokens)
                    held_out.append(self._windows(f"The held-out end of {name}", content, end))
                kept.append(self._windows(name, content, tokens))
            elif holdout:
                others, drawn = holdout.divide_records(content.num_records)
                kept.append(self._packed(name, content, others))
                held_out.append(self._packed(name, content, drawn, "held-out sample"))
            else:
                kept.append(self._packed(name, content))
        if not any(part.rows.num_rows for part in kept):
            reasons = " ".join(self.notes[num_notes:])
            if any(part.num_tokens for part in held_out):
                reasons = f"data.eval_fraction={self.config.eval_fraction} leaves too little of it. {reasons}"
            reasons = reasons.strip() or "It is empty. Add data, or remove it."
            raise InputError(f"{source.key}: {source.name} gives no sample. {reasons}")
        self._note_skipped(source)
        return kept, held_out

    def _contents(
        self, source: Source, files_are_documents: bool
    ) -> Iterator[tuple[Corpus | TokenFile, bool]]:
        """Each with whether it is one stream of tokens, and not documents to pack."""
        if source.objects:
            objects = [source.objects[file] for file in source.of_format(*TOKENS)]
            is_held_out = source.key.startswith("data.eval_")
            yield from ((each, True) for each in check_token_objects(objects, is_held_out, self.vocab_size))
        else:
            yield from ((check_token_file(x, self.show_progress), True) for x in source.of_format(*TOKENS))
        if files := source.of_format("text"):
            yield self._corpus(source, files), not files_are_documents
        if files := source.of_format(*RECORDS):
            yield self._corpus(source, files), False

    def _read(self) -> Read | None:
        return type(self).read

    def _rows(self, corpus: Corpus, packing: Packing) -> PackedRows:
        return PackedRows(corpus, packing)

    def _corpus(self, source: Source, files: Sequence[Path]) -> Corpus:
        main = self.tokenizer_files.main
        corpus = prepare(
            files,
            self.config,
            self.seq_len,
            self.tokenizer_files,
            lambda: self.tokenizer,
            self.show_progress,
            self._read(),
            self.processor,
        )
        if corpus.has_text and self.pretrained_dir and main is None and self.config.tokenizer is None:
            check_reads_bytes(self.pretrained_dir, self.vocab_size)
            self.notes.append(f"{self.pretrained_dir} has no tokenizer: text is read as bytes.")
        self.notes += corpus.notes()
        if main and not corpus.closed:
            self.notes.append(
                f"{main} names no end token, so documents end without one. "
                "Set eos_token in a tokenizer_config.json beside it."
            )
        for name in corpus.absent_fields:
            self.notes.append(f"data.fields names {name}, and no record of {source.name} has that field.")
        return corpus

    def _windows(self, name: str, stream: Corpus | TokenFile, tokens: range) -> Part:
        rows = Windows(stream.read, tokens, self.seq_len)
        if isinstance(stream, TokenObject):
            rows = FetchedWindows(stream, tokens, self.seq_len)
        unused = len(tokens) - 1 - rows.num_rows * self.seq_len
        if tokens and not rows.num_rows:
            self.notes.append(
                f"{name} has {_count(len(tokens), 'token')}, and a sequence needs {self.seq_len + 1}. "
                "Add data, or lower train.seq_len."
            )
        elif unused > len(tokens) // 20:
            self.notes.append(
                f"{name}: the last {unused:,} of {len(tokens):,} tokens are too few for a sequence."
            )
        is_whole = len(tokens) == stream.num_tokens
        identity = stream.digest if is_whole else [stream.digest, tokens.start, tokens.stop]
        if isinstance(stream, TokenFile):
            outline = stream.outline if is_whole else [stream.outline, tokens.start, tokens.stop]
            url = stream.file if isinstance(stream, TokenObject) and not stream.is_scanned else None
            return Part(rows, identity, 1, len(tokens), None, outline=outline, url=url)
        return Part(rows, identity, stream.num_documents, len(tokens), stream)

    def _packed(
        self, name: str, corpus: Corpus, selection: Selection | None = None, noun: str = "sample"
    ) -> Part:
        packing, rules = self._pack(name, corpus, selection)
        limit, fix = f"train.seq_len={self.seq_len}", f" train.seq_len={packing.longest} holds them all."
        for loss, what, advice in (
            ("empty", "dropped for having no counted token", ""),
            ("late", f"dropped for having no counted token within {limit}", fix),
            ("cut", f"cut short at {limit}", fix),
            ("long", f"dropped, as an answer of the pair would be cut off at {limit}", fix),
        ):
            if loss in packing.losses:
                count, first = packing.losses[loss]
                self.notes.append(
                    f"{count:,} of {_count(packing.num_documents, noun)} {what}, "
                    f"the first at {corpus.place(first)}.{advice}"
                )
        identity = [corpus.digest, rules.most, *(astuple(selection) if selection else ())]
        if rules.shares_prefixes:
            identity.append(packing.digest)
        if corpus.num_pictures and self.processor:
            identity += [corpus.pictures_digest, self.processor.settings()]
        counts = packing.num_documents, packing.num_tokens
        rows = self._rows(corpus, packing)
        return Part(
            rows, identity, *counts, corpus, packing.num_places, packing.num_shared, rules.shares_prefixes
        )

    def _pack(self, name: str, corpus: Corpus, selection: Selection | None) -> tuple[Packing, Rules]:
        """With trees, where they are allowed and worth it."""
        config, why_not = self.config, self.sharing.why_not
        # The padding counts as a further document.
        most = max_pairs(self.seq_len) if self.in_pairs else max(max_documents(self.seq_len) - 1, 1)
        is_mixed = self.mixes_records and config.shuffle
        apart = Rules(self.seq_len, most if config.pack else 1, self.in_pairs, is_mixed=is_mixed)
        if config.pack and (config.share_prefixes is not False or why_not):
            together = apart._replace(shares_prefixes=True, length_limits=self.sharing.length_limits)
            packing = pack(corpus, together, selection)
            total = packing.num_places + packing.num_shared
            has_turns = not self.in_pairs and packing.num_shared > packing.num_shared_by_records
            is_worth_it = has_turns or packing.num_shared_by_records > _LEAST_SAVING * total
            if is_worth_it and why_not:
                saved = (packing.num_shared_by_records if self.in_pairs else packing.num_shared) / total
                self.notes.append(
                    f"{name}: samples repeat the prefixes that they have in common, which are {saved:.0%} of "
                    f"the tokens. {why_not}"
                )
            elif is_worth_it or config.share_prefixes:
                return packing, together
        return pack(corpus, apart, selection), apart

    def _note_skipped(self, source: Source) -> None:
        unknown = [file for file in source.skipped if format_of(file) in (None, "text")]
        if self.processor:  # The records may well name the pictures beside them.
            unknown = [file for file in unknown if file.suffix.lower() not in PICTURE_ENDINGS]
        if unknown:
            self.notes.append(
                f"{source.name}: skipped {_count(len(unknown), 'file')} with an unknown ending, "
                f"such as {unknown[0].name}."
            )
        if beside := [file for file in source.skipped if format_of(file) not in (None, "text")]:
            self.notes.append(
                f"{source.name}: skipped {_count(len(beside), 'file')} of another format, such as "
                f"{beside[0].name}. To use them too, give them an entry of their own in {source.key}."
            )

    def _check_vocabulary(self, stream: Corpus | TokenFile) -> None:
        if self.vocab_size is None or stream.largest_token < self.vocab_size:
            return
        if isinstance(stream, TokenFile):
            where, is_text = f"{stream.file}, index {stream.largest_at}", False
        else:
            where, is_text = stream.place(stream.document_at(stream.largest_at)), stream.has_text
        raise beyond_vocabulary(where, stream.largest_token, self.vocab_size, is_text)


class PairBuilder(PartBuilder):
    """For `objective=dpo`."""

    read, samples = read_pairs, PairSamples
    in_pairs = is_always_trees = True

    def _contents(
        self, source: Source, files_are_documents: bool
    ) -> Iterator[tuple[Corpus | TokenFile, bool]]:
        if others := source.of_format("text", *TOKENS):
            raise InputError(
                f"This objective needs records with a chosen and a rejected answer, and {others[0]} holds "
                f"none. Name such files in {source.key}."
            )
        return super()._contents(source, files_are_documents)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
