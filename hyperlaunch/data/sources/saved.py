"""The folders that the `datasets` library writes with `save_to_disk`. They are read without it."""

import json
import os
from pathlib import Path
from typing import Any

from hyperlaunch.data.sources.objects import exists, url_of
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.machine.urls import Url, is_url

_SPLITS_FILE, _STATE_FILE, _INFO_FILE = "dataset_dict.json", "state.json", "dataset_info.json"


def has_splits(folder: str) -> bool:
    """Whether it is a saved `DatasetDict`, which has a folder for each split."""
    if is_url(folder):
        return exists("data.path", Url(folder) / _SPLITS_FILE)
    return Path(folder, _SPLITS_FILE).is_file()


def split_folder(folder: str, key: str, split: str) -> str:
    splits = _read_list(Path(folder, _SPLITS_FILE), "splits")
    if split not in splits:
        raise InputError(
            f"{key}: {folder} has no split {split}.{did_you_mean(split, splits)} "
            f"Set {key} to one of {', '.join(splits)}."
        )
    return os.path.join(folder, split)


def without_metadata(key: str, files: list[Path]) -> list[Path]:
    """Of a saved folder, only the files that its state lists: others are metadata, or caches of `map`."""
    for file in files:
        if file.name == _SPLITS_FILE:
            raise InputError(
                f"{key}: {file.parent} holds the splits {', '.join(_read_list(file, 'splits'))}, which must "
                f"not be mixed. Name the folder of one of them in {key}."
            )
    folders = {file.parent for file in files if file.suffix == ".arrow" or file.name == _INFO_FILE}
    states = [file for file in files if file.name == _STATE_FILE and file.parent in folders]
    saved = {state.parent for state in states}
    kept = [file for file in files if file.parent not in saved]
    for state in states:
        entries = _read_list(state, "_data_files")
        if not entries:
            raise InputError(
                f"{key}: the split in {state.parent} has no rows. Name another, or save it again with some."
            )
        kept += [state.parent / entry["filename"] for entry in entries]
    return sorted(kept)


def _read_list(file: Path, name: str) -> list[Any]:
    try:
        return list(json.loads(url_of(file).read() if is_url(file) else file.read_bytes())[name])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{file} is not as save_to_disk writes it. Save the data set again.") from None
