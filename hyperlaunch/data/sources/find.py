"""What the keys of `data` name to train and to evaluate on. It lists files and objects, and reads no data."""

import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from hyperlaunch.config.schema.data import DataConfig, FieldsConfig, looks_like_hub_id
from hyperlaunch.data.sources.files import Source, default_source, find_source
from hyperlaunch.data.sources.formats import naming_urls
from hyperlaunch.data.sources.hub import HubSplit, check_installed
from hyperlaunch.data.sources.saved import has_splits, split_folder
from hyperlaunch.data.sources.split_names import ALL, TRAIN, UNNAMED, by_split, split_named
from hyperlaunch.errors import InputError, did_you_mean


@naming_urls()
def find_sources(config: DataConfig, training: bool = True) -> tuple[list[Source], list[Source]]:
    """The sources of `data.path`, and those that are only evaluated on.

    Without `training`, `data.path` is looked at only if the held-out data comes from it.
    """
    train: list[Source] = []
    held_out: list[Source] = []
    is_needed = (training or config.eval_fraction) and config.target is None
    local = _local_sources(config, must_exist=bool(is_needed)) if is_needed or config.eval_split else {}
    if config.eval_split:
        held_out += _splits(config, local, "data.eval_split", config.eval_split).values()
    held_out += map(_eval_source, config.eval_path)
    if is_needed:
        found = local | _splits(config, local, "data.split", config.split)
        train = [_without(found[at], held_out) for at in sorted(found)] or [default_source()]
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


def _local_sources(config: DataConfig, must_exist: bool) -> dict[int, Source]:
    """The entries that are files, plain folders or globs, by their place in `data.path`."""
    hub_ids, sources = _hub_ids(config), {}
    for at, entry in enumerate(config.path):
        if at not in hub_ids and not has_splits(entry):
            with nullcontext() if must_exist else suppress(InputError):
                sources[at] = find_source("data.path", entry)
    return sources


def _splits(
    config: DataConfig, local: dict[int, Source], key: str, names: Sequence[str]
) -> dict[int, Source]:
    """The named split of each data set that has splits, by its place in `data.path`."""
    revisions = hub_revisions(config)
    subsets = _one_for_each("data.subset", config.subset, _hub_ids(config), "hub id")
    divided = [
        at
        for at, entry in enumerate(config.path)
        if at in revisions or has_splits(entry) or (at in local and by_split(local[at].files))
    ]
    sources = {}
    for at, name in _one_for_each(key, names, divided, "data set with splits").items():
        entry, split = config.path[at], name or "train"
        if at in revisions:
            check_installed(entry)
            subset = None if subsets[at] == "default" else subsets[at]
            wanted = HubSplit(entry, subset, revisions[at], split, key)
            sources[at] = Source(key, f"{entry} ({split})", hub=wanted)
        elif at in local:
            sources[at] = _named_files(local[at], key, split, config)
        else:
            sources[at] = find_source(key, split_folder(entry, key, split))
    return sources


def _named_files(source: Source, key: str, wanted: str, config: DataConfig) -> Source:
    """The files of a folder or a glob whose names put them in the split. `wanted` may be a sum."""
    if wanted == ALL:
        return replace(source, key=key)
    splits = by_split(source.files)
    if UNNAMED in splits:
        # Such a file may be the training data, or the whole from which the others were cut.
        other = next(files[0] for name, files in splits.items() if name not in (TRAIN, UNNAMED))
        if TRAIN in splits or not (config.eval_split or config.eval_path):
            raise InputError(
                f"data.path: {source.name} holds {other}, which looks like held-out data, and "
                f"{splits[UNNAMED][0]}, whose name tells no split. Name the files to train on in data.path, "
                f"or train on all of them with data.split={ALL}."
            )
        splits[TRAIN] = splits.pop(UNNAMED)
    chosen = set()
    for name in map(str.strip, wanted.split("+")):
        if (split := split_named(name, splits)) is None:
            raise InputError(
                f"{key}: {source.name} has no split {name}.{did_you_mean(name, splits)} "
                f"Set {key} to one of {', '.join(splits)}."
            )
        chosen.update(splits[split])
    others = tuple(file for file in source.files if file not in chosen) if key == "data.split" else ()
    return replace(source, key=key, files=tuple(sorted(chosen)), held_out=others)


def _eval_source(entry: str) -> Source:
    source = find_source("data.eval_path", entry)
    if train := by_split(source.files).get(TRAIN):
        raise InputError(
            f"data.eval_path: {entry} also holds {train[0]}, which looks like training data. Name only the "
            "files to evaluate on."
        )
    return source


def _without(source: Source, held_out: Sequence[Source]) -> Source:
    """An entry that is wholly in `data.eval_path` stays: some people evaluate on what they train on."""
    if not held_out:
        return source
    real = {file: os.path.realpath(file) for file in source.files}
    for other in held_out:
        evaluated = set(map(os.path.realpath, other.files))
        shared = [file for file in source.files if real[file] in evaluated]
        if shared and other.key == "data.eval_split":
            raise InputError(
                f"{shared[0]} is in data.split and in data.eval_split, so it is not held out. Name another "
                "split in one of them."
            )
        if 0 < len(shared) < len(source.files):
            kept = tuple(file for file in source.files if real[file] not in evaluated)
            source = replace(source, files=kept, held_out=(*source.held_out, *shared))
    return source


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
