"""A run's data: found, tokenized, checked and put in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np

from hyperlaunch.config.job import DataSpec
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.corpus.holdout import Holdout
from hyperlaunch.data.custom_dataset import CustomDataset, DatasetSamples
from hyperlaunch.data.order import shares_of
from hyperlaunch.data.parts import Part, PartBuilder
from hyperlaunch.data.pictures.gallery import Gallery
from hyperlaunch.data.samples import Rows, Samples
from hyperlaunch.data.sources.files import Source
from hyperlaunch.data.sources.find import find_sources
from hyperlaunch.data.sources.formats import naming_urls, with_urls
from hyperlaunch.data.sources.hub import check_disjoint
from hyperlaunch.data.tokenizer_files import check_tokenizer_keys
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import is_url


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
    has_records: bool = False
    corrections: Sequence[str] = ()
    """Those of `config/migrations.py` that hold for the training data."""
    fingerprint_with_values: str | None = None
    """That of a run which stored the values of `data.args` where this one has references."""
    gallery: Gallery | None = None
    """The pictures of `train` and `eval`, if the run takes any."""
    has_trees: bool = False
    """Whether samples of `train` or of `eval` share prefixes, so that batches have `SUBTREE_ENDS`."""
    shares_prefixes: bool = False
    """As in `Part`, for `train`."""
    num_places: int = 0
    num_shared: int = 0
    """The places that the documents of `train` fill, and how many more they would fill without trees."""

    version: str = ""
    """`PLACE:DIGEST`. The fingerprint has only the length and the head of a token file, so as to be the same
    on a disk and at a URL. This digest follows every token, and compares with those of the same place."""

    def is_same_as(self, fingerprint: str, version: str) -> bool:
        """Whether a checkpoint with these was trained on this data."""
        if not version:  # Earlier releases had that digest as the fingerprint.
            digest = self.version.partition(":")[2]
            return fingerprint in (self.fingerprint, self.fingerprint_with_values, digest or None)
        return fingerprint == self.fingerprint and (version == self.version or self.has_moved_from(version))

    def has_moved_from(self, version: str) -> bool:
        """Whether token files have gone to a URL or come from one, so that their digests do not compare."""
        return bool(version) and not version.startswith(self.version.partition(":")[0])

    def describe_trees(self) -> str | None:
        if not self.num_shared:
            return None
        total = self.num_places + self.num_shared
        return (
            f"save {self.num_shared:,} of {total:,} tokens ({self.num_shared / total:.0%}), as samples share "
            "their prefixes"
        )


def check_sources(data: DataConfig, runs_here: bool = True) -> None:
    """Refuse what can be refused without reading a file. Only a machine that trains need reach a URL."""
    if runs_here or not any(map(is_url, (*data.path, *data.eval_path))):
        find_sources(data)
    check_tokenizer_keys(data)


def is_packed(spec: DataSpec, training: bool = True) -> bool:
    """Whether batches carry positions. It reads no file."""
    train, held_out = find_sources(spec.config, training)
    return _is_packed(spec, [*train, *held_out])


@naming_urls()
def load_data(
    spec: DataSpec,
    pretrained_dir: Path | None,
    vocab_size: int | None,
    show_progress: bool = False,
    training: bool = True,
    reader: Callable[..., PartBuilder] = PartBuilder,
) -> Data:
    """Builds what the cache lacks under a file lock, so every rank may call it at once.

    Without `training`, the files of `data.path` need not exist, unless the held-out data comes from them.
    """
    config, seq_len = spec.config, spec.seq_len
    train_sources, eval_sources = find_sources(config, training)
    check_tokenizer_keys(config)
    builder = reader(config, seq_len, pretrained_dir, vocab_size, show_progress, spec.sharing)
    packed = builder.is_always_packed or builder.is_always_trees
    packed = packed or _is_packed(spec, [*train_sources, *eval_sources])
    notes = _notes_on_sources(config, train_sources, eval_sources)
    train_sources = [source.fetched(show_progress) for source in train_sources]
    eval_sources = [source.fetched(show_progress) for source in eval_sources]
    for trained, evaluated in product(train_sources, eval_sources):
        if trained.hub and evaluated.hub:
            check_disjoint(trained.hub, evaluated.hub)

    builder.notes += notes
    train, held_out = _divided(spec, builder, train_sources)
    held_out += [builder.parts(each, _files_are_documents(spec, each))[0] for each in eval_sources]
    parts = list(chain(*train))
    of_text = [part.corpus for part in parts if part.corpus and part.corpus.has_text]

    gallery = None
    if builder.processor:
        gallery = Gallery(builder.processor, [x.corpus for x in (*parts, *chain(*held_out)) if x.corpus])
    has_trees = builder.is_always_trees or (packed and config.share_prefixes is True)
    has_trees = has_trees or any(part.num_shared for part in (*parts, *chain(*held_out)))
    samples = partial(builder.samples, seq_len=seq_len, packed=packed, has_trees=has_trees, gallery=gallery)
    return Data(
        train=samples(_rows(train), endless=True, seed=_shuffle_seed(spec), weights=config.weights),
        eval=samples(_rows(held_out), endless=False) if held_out else None,
        gallery=gallery,
        packed=packed,
        has_trees=has_trees,
        shares_prefixes=any(part.shares_prefixes for part in parts),
        num_places=sum(part.num_places for part in parts),
        num_shared=sum(part.num_shared for part in parts),
        notes=list(map(with_urls, dict.fromkeys(builder.notes))),
        fingerprint=_fingerprint(spec, _identities(train, outlined=True)),
        version=f"{digest_of([x.url for x in parts if x.url])}:{_fingerprint(spec, _identities(train))}",
        eval_fingerprint=digest_of(_identities(held_out), seq_len),
        tokenizer_name=_tokenizer_name(spec, builder) if of_text else None,
        tokenizer_size=of_text[0].tokenizer_size if of_text else None,
        num_documents=sum(part.num_documents for part in parts),
        num_tokens=sum(part.num_tokens for part in parts),
        counted_specials={
            index: text
            for part in parts
            if part.corpus
            for text, index in part.corpus.counted_specials.items()
        },
        has_records=any(source.has_records for source in train_sources),
        corrections=[
            *(f"{source.held_out[0]} was trained on" for source in train_sources if source.held_out),
            *(text for part in parts if part.corpus for text in part.corpus.corrections()),
        ],
    )


def data_of_dataset(
    spec: DataSpec, dataset: CustomDataset, ignores_padding: bool, held_out: CustomDataset | None = None
) -> Data:
    """The run's data from a map-style data set. `held_out` is a second one, to evaluate on."""
    fraction = spec.config.eval_fraction
    _, drawn = Holdout(fraction, spec.seed).divide_records(dataset.size)
    if fraction and drawn.num_drawn in (0, dataset.size):
        raise InputError(
            f"data.eval_fraction={fraction} holds out {drawn.num_drawn} of {dataset.size} samples. Use a "
            "share that leaves some on each side."
        )
    is_held_out, evaluated = drawn.mask(dataset.size), None
    if held_out is not None:
        evaluated = DatasetSamples(held_out, np.arange(held_out.size), False, None, ignores_padding)
    elif fraction:
        evaluated = DatasetSamples(dataset, np.flatnonzero(is_held_out), False, None, ignores_padding)
    # An argument from the environment counts by its reference, so that a key may be rotated.
    identity = dataset.identity(spec.written_args)
    order = drawn.num_drawn, spec.seed, spec.config.shuffle
    fingerprint = digest_of(identity, *order)
    return Data(
        train=DatasetSamples(
            dataset, np.flatnonzero(~is_held_out), True, _shuffle_seed(spec), ignores_padding
        ),
        eval=evaluated,
        packed=False,
        notes=[],
        fingerprint=fingerprint,
        eval_fingerprint=held_out.identity(None)
        if held_out
        else digest_of(identity, drawn.num_drawn, spec.seed),
        tokenizer_name=None,
        tokenizer_size=None,
        num_documents=dataset.size,
        num_tokens=0,
        counted_specials={},
        fingerprint_with_values=digest_of(dataset.identity(spec.config.args), *order),
    )


def _divided(
    spec: DataSpec, builder: PartBuilder, sources: Sequence[Source]
) -> tuple[list[list[Part]], list[list[Part]]]:
    """For each source the parts to train on, and those that `data.eval_fraction` holds out, if it is set."""
    fraction = spec.config.eval_fraction
    holdout = Holdout(fraction, spec.seed) if fraction else None
    divided = [builder.parts(each, _files_are_documents(spec, each), holdout) for each in sources]
    train, held_out = [kept for kept, _ in divided], [held for _, held in divided if held]
    if holdout and not any(part.rows.num_rows for part in chain(*held_out)):
        if not holdout.num_records:
            cause = f"the tokens that it holds out fill no sequence of train.seq_len={spec.seq_len}"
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


def _is_packed(spec: DataSpec, sources: Sequence[Source]) -> bool:
    return spec.config.pack and any(each.has_records or _files_are_documents(spec, each) for each in sources)


def _files_are_documents(spec: DataSpec, source: Source) -> bool:
    """Else its text files are one stream, and attention needs no mask."""
    tokenizer = spec.config.tokenizer or spec.pretrained or "bytes"
    return spec.config.pack and tokenizer != "bytes" and len(source.of_format("text")) > 1


def _tokenizer_name(spec: DataSpec, builder: PartBuilder) -> str:
    if builder.tokenizer_files.main is None:
        return "bytes"
    return spec.config.tokenizer or spec.pretrained or str(builder.pretrained_dir)


def _shuffle_seed(spec: DataSpec) -> int | None:
    return spec.seed if spec.config.shuffle else None


def _rows(sources: Sequence[Sequence[Part]]) -> list[list[Rows]]:
    return [[part.rows for part in parts] for parts in sources]


def _fingerprint(spec: DataSpec, identities: list[object]) -> str:
    """Checkpoints store it, so the same tokens in the same order must give the same one in every release."""
    shares = str(shares_of(spec.config.weights or [1]))
    return digest_of(identities, spec.seq_len, _shuffle_seed(spec), shares)


def _identities(sources: Sequence[Sequence[Part]], outlined: bool = False) -> list[object]:
    identities: list[object] = []
    for parts in sources:
        identities += [part.outline if outlined and part.outline else part.identity for part in parts]
        identities.append([part.rows.num_rows for part in parts])
    return identities
