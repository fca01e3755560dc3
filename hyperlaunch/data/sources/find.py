"""What the keys of `data` name to train and to evaluate on. It reads no data and needs no network."""

import os
from collections.abc import Sequence
from pathlib import Path

from hyperlaunch.config.schema.data import DataConfig, FieldsConfig, looks_like_hub_id
from hyperlaunch.data.sources.files import Source, default_source, find_source
from hyperlaunch.data.sources.hub import HubSplit, check_installed
from hyperlaunch.data.sources.saved import has_splits, split_folder
from hyperlaunch.errors import InputError


def find_sources(config: DataConfig, training: bool = True) -> tuple[list[Source], list[Source]]:
    """The sources of `data.path`, and those that are only evaluated on.

    Without `training`, `data.path` is looked at only if the held-out data comes from it.
    """
    train: list[Source] = []
    held_out: list[Source] = []
    if (training or config.eval_fraction) and config.target is None:
        splits = _splits(config, "data.split", config.split)
        train = [splits.get(at) or find_source("data.path", entry) for at, entry in enumerate(config.path)]
        train = train or [default_source()]
    if config.eval_split:
        held_out += _splits(config, "data.eval_split", config.eval_split).values()
    held_out += [find_source("data.eval_path", entry) for entry in config.eval_path]
    has_records = any(source.has_records for source in (*train, *held_out))
    if training and config.fields != FieldsConfig() and not has_records:
        raise InputError(
            "data.fields has no effect: data.path names no file of records. Remove it, or, if a .txt file "
            "holds a table, rename that to end in .tsv or .csv."
        )
    return train, held_out


def hub_revisions(config: DataConfig) -> dict[int, str | None]:
    """The revision of each hub id, by its place in `data.path`."""
    return _one_for_each("data.revision", config.revision, _hub_ids(config), "hub id")


def _splits(config: DataConfig, key: str, names: Sequence[str]) -> dict[int, Source]:
    """The named split of each data set that has splits, by its place in `data.path`."""
    revisions = hub_revisions(config)
    subsets = _one_for_each("data.subset", config.subset, _hub_ids(config), "hub id")
    divided = [at for at, entry in enumerate(config.path) if at in revisions or has_splits(Path(entry))]
    sources = {}
    for at, name in _one_for_each(key, names, divided, "data set with splits").items():
        entry, split = config.path[at], name or "train"
        if at in revisions:
            check_installed(entry)
            subset = None if subsets[at] == "default" else subsets[at]
            wanted = HubSplit(entry, subset, revisions[at], split, key)
            sources[at] = Source(key, f"{entry} ({split})", hub=wanted)
        else:
            sources[at] = find_source(key, str(split_folder(Path(entry), key, split)))
    return sources


def _hub_ids(config: DataConfig) -> list[int]:
    """Their places in `data.path`. Below a folder that exists, a name is a mistyped path and no hub id."""
    return [
        at
        for at, entry in enumerate(config.path)
        if looks_like_hub_id(entry) and not os.path.lexists(entry.partition("/")[0])
    ]


def _one_for_each(key: str, values: Sequence[str], places: list[int], noun: str) -> dict[int, str | None]:
    if values and not places:
        raise InputError(f"{key} has no effect: data.path names no {noun}. Remove it.")
    if len(values) <= 1:
        return dict.fromkeys(places, values[0] if values else None)
    if len(values) != len(places):
        raise InputError(
            f"{key} has {len(values)} entries. Give one for all, or one for each {noun} in data.path, "
            f"which has {len(places)}."
        )
    return dict(zip(places, values, strict=True))
