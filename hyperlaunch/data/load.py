"""A run's data: found, tokenized, checked and put in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.corpus.holdout import Holdout
from hyperlaunch.data.first_release.changes import FirstReleaseBuilder, describe_changes
from hyperlaunch.data.order import shares_of
from hyperlaunch.data.own_dataset import DatasetSamples, OwnDataset
from hyperlaunch.data.pairs import PairSamples
from hyperlaunch.data.parts import PairBuilder, Part, PartBuilder
from hyperlaunch.data.samples import Rows, Samples
from hyperlaunch.data.sources.files import Source
from hyperlaunch.data.sources.find import find_sources
from hyperlaunch.data.sources.hub import check_disjoint
from hyperlaunch.data.tokenizer_files import check_tokenizer_keys
from hyperlaunch.errors import InputError

if TYPE_CHECKING:
    from hyperlaunch.config.schema.run import Run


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
    """None, like the size, where `data.path` holds tokens alone."""
    tokenizer_size: int | None
    num_documents: int
    num_tokens: int
    counted_specials: dict[int, str]
    """The special tokens that the loss counts somewhere in the training data."""
    changes_since: Callable[[str], list[str] | None]
    """Takes a checkpoint's fingerprint. Gives no sentence for this data, and None for other data.

    Where the first release made that fingerprint of the same files, it says what is rendered differently now.
    """
    corrections: Sequence[str] = ()
    """Where release 0.2.0 read the training data differently, as clauses."""
    fingerprint_with_values: str | None = None
    """That of a run which stored the values of `data.args` where this one has references."""


def check_sources(data: DataConfig) -> None:
    """Refuse what can be refused without reading a file."""
    find_sources(data)
    check_tokenizer_keys(data)


def is_packed(run: "Run", training: bool = True) -> bool:
    """Whether batches carry positions. It reads no file."""
    train, held_out = find_sources(run.data, training)
    return _is_packed(run, [*train, *held_out])


def load_data(
    run: "Run",
    pretrained_dir: Path | None,
    vocab_size: int | None,
    show_progress: bool = False,
    training: bool = True,
) -> Data:
    """Builds what the cache lacks under a file lock, so every rank may call it at once.

    Without `training`, the files of `data.path` need not exist, unless the held-out data comes from them.
    """
    config, seq_len, of_pairs = run.data, run.train.seq_len, run.objective.kind == "dpo"
    if config.target is not None:
        return _own_data(run, config.target, vocab_size)
    train_sources, eval_sources = find_sources(config, training)
    check_tokenizer_keys(config)
    packed = _is_packed(run, [*train_sources, *eval_sources])
    train_sources = [source.fetched() for source in train_sources]
    eval_sources = [source.fetched() for source in eval_sources]
    for trained, evaluated in product(train_sources, eval_sources):
        if trained.hub and evaluated.hub:
            check_disjoint(trained.hub, evaluated.hub)

    samples = PairSamples if of_pairs else Samples
    builder = (PairBuilder if of_pairs else PartBuilder)(
        config, seq_len, pretrained_dir, vocab_size, show_progress
    )
    builder.notes += _notes_on_sources(config, train_sources, eval_sources)
    train, held_out = _divided(run, builder, train_sources)
    held_out += [builder.parts(each, _files_are_documents(run, each))[0] for each in eval_sources]
    fingerprint = _fingerprint(run, train)
    parts = list(chain(*train))
    of_text = [part.corpus for part in parts if part.corpus and part.corpus.has_text]

    def changes_since(stored: str) -> list[str] | None:
        if stored == fingerprint:
            return []
        earlier = FirstReleaseBuilder(config, seq_len, pretrained_dir, None, show_progress)
        try:
            old, _ = _divided(run, earlier, train_sources)
        except InputError:  # That release could not read these files, so it trained on others.
            return None
        if _fingerprint(run, old) != stored:
            return None
        return describe_changes(list(chain(*old)), earlier.tokenizer, parts, builder.tokenizer)

    return Data(
        train=samples(
            _rows(train),
            seq_len,
            packed=packed,
            endless=True,
            seed=_shuffle_seed(run),
            weights=config.weights,
        ),
        eval=samples(_rows(held_out), seq_len, packed=packed, endless=False) if held_out else None,
        packed=packed,
        notes=list(dict.fromkeys(builder.notes)),
        fingerprint=fingerprint,
        eval_fingerprint=digest_of(_identities(held_out), seq_len),
        tokenizer_name=_tokenizer_name(run, builder) if of_text else None,
        tokenizer_size=of_text[0].tokenizer_size if of_text else None,
        num_documents=sum(part.num_documents for part in parts),
        num_tokens=sum(part.num_tokens for part in parts),
        counted_specials={
            index: text
            for part in parts
            if part.corpus
            for text, index in part.corpus.counted_specials.items()
        },
        changes_since=changes_since,
        corrections=[
            *(f"{source.held_out[0]} was trained on" for source in train_sources if source.held_out),
            *(text for part in parts if part.corpus for text in part.corpus.corrections()),
        ],
    )


def _own_data(run: "Run", target: str, vocab_size: int | None) -> Data:
    dataset = OwnDataset(target, run.data.args, run.run.seed, run.search_path, vocab_size)
    fraction = run.data.eval_fraction
    _, drawn = Holdout(fraction, run.run.seed).divide_records(dataset.size)
    if fraction and drawn.num_drawn in (0, dataset.size):
        raise InputError(
            f"data.eval_fraction={fraction} holds out {drawn.num_drawn} of {dataset.size} samples. Use a "
            "share that leaves some on each side."
        )
    is_held_out, by_labels = drawn.mask(dataset.size), run.objective.target is None
    held_out = DatasetSamples(dataset, np.flatnonzero(is_held_out), False, None, by_labels)
    # An argument from the environment counts by its reference, so that a key may be rotated.
    identity = dataset.identity(written_tree(run)["data"]["args"])
    order = drawn.num_drawn, run.run.seed, run.data.shuffle
    fingerprint = digest_of(identity, *order)
    return Data(
        train=DatasetSamples(dataset, np.flatnonzero(~is_held_out), True, _shuffle_seed(run), by_labels),
        eval=held_out if fraction else None,
        packed=False,
        notes=[],
        fingerprint=fingerprint,
        eval_fingerprint=digest_of(identity, drawn.num_drawn, run.run.seed),
        tokenizer_name=None,
        tokenizer_size=None,
        num_documents=dataset.size,
        num_tokens=0,
        counted_specials={},
        changes_since=lambda stored: [] if stored == fingerprint else None,
        fingerprint_with_values=digest_of(dataset.identity(run.data.args), *order),
    )


def _divided(
    run: "Run", builder: PartBuilder, sources: Sequence[Source]
) -> tuple[list[list[Part]], list[list[Part]]]:
    """For each source the parts to train on, and those that `data.eval_fraction` holds out, if it is set."""
    fraction = run.data.eval_fraction
    holdout = Holdout(fraction, run.run.seed) if fraction else None
    divided = [builder.parts(each, _files_are_documents(run, each), holdout) for each in sources]
    train, held_out = [kept for kept, _ in divided], [held for _, held in divided if held]
    if holdout and not any(part.rows.num_rows for part in chain(*held_out)):
        if not holdout.num_records:
            cause = f"the tokens that it holds out fill no sequence of train.seq_len={run.train.seq_len}"
        else:
            cause = f"it holds out {holdout.num_held_out:,} of {holdout.num_records:,} records"
            cause += ", which have no counted token within train.seq_len" * bool(holdout.num_held_out)
        raise InputError(
            f"data.eval_fraction={fraction} leaves nothing to evaluate on: {cause}. Raise it, or name other "
            "files in data.eval_path instead."
        )
    return train, held_out


def _notes_on_sources(config: DataConfig, train: Sequence[Source], held_out: Sequence[Source]) -> list[str]:
    notes = []
    if train and not config.path:
        notes.append("data.path is not set: training on the text of Python's standard library.")
    evaluated = {file for source in held_out for file in source.files}
    for source in train:
        if unused := [file for file in source.held_out if file not in evaluated]:
            others = f" and {len(unused) - 1:,} more" if len(unused) > 1 else ""
            notes.append(
                f"{source.name}: not training on {unused[0].name}{others}, of another split. "
                f"data.eval_split evaluates on a split, and data.split=all trains on every file."
            )
    trained = {file for source in train for file in source.files}
    for source in held_out:
        if shared := trained.intersection(source.files):
            notes.append(f"{min(shared)} is in data.path and {source.key}, so it is not held out.")
    return notes


def _is_packed(run: "Run", sources: Sequence[Source]) -> bool:
    if run.objective.kind == "dpo":  # Even one pair needs positions.
        return True
    return run.data.pack and any(each.has_records or _files_are_documents(run, each) for each in sources)


def _files_are_documents(run: "Run", source: Source) -> bool:
    """Else its text files are one stream, and attention needs no mask."""
    tokenizer = run.data.tokenizer or run.model.pretrained or "bytes"
    return run.data.pack and tokenizer != "bytes" and len(source.of_format("text")) > 1


def _tokenizer_name(run: "Run", builder: PartBuilder) -> str:
    if builder.tokenizer_files.main is None:
        return "bytes"
    return run.data.tokenizer or run.model.pretrained or str(builder.pretrained_dir)


def _shuffle_seed(run: "Run") -> int | None:
    return run.run.seed if run.data.shuffle else None


def _rows(sources: Sequence[Sequence[Part]]) -> list[list[Rows]]:
    return [[part.rows for part in parts] for parts in sources]


def _fingerprint(run: "Run", sources: Sequence[Sequence[Part]]) -> str:
    """Checkpoints store it, so the same tokens in the same order must give the same one in every release."""
    shares = str(shares_of(run.data.weights or [1]))
    return digest_of(_identities(sources), run.train.seq_len, _shuffle_seed(run), shares)


def _identities(sources: Sequence[Sequence[Part]]) -> list[object]:
    identities: list[object] = []
    for parts in sources:
        identities += [part.identity for part in parts]
        identities.append([part.rows.num_rows for part in parts])
    return identities
