"""The splits that the names of files and folders tell, such as train.bin beside val.bin."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

TRAIN, UNNAMED, ALL = "train", "", "all"

_TRAIN_WORDS = ("train", "training")
_HELD_OUT_WORDS = (
    ("validation", "valid", "val", "dev"),
    ("test", "testing"),
    ("eval", "evaluation", "holdout", "heldout"),
)
_SPLIT_OF_WORD = {word: word for synonyms in _HELD_OUT_WORDS for word in synonyms}
_SPLIT_OF_WORD |= dict.fromkeys(_TRAIN_WORDS, TRAIN)
_WORD = re.compile(r"[^\W\d_]+")
_FILLER = re.compile(r"^of$|(dataset|data|set|split)$")


def by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """The files of each split. Empty unless some are held out and some are not."""
    if len(files) < 2:
        return {}
    root = os.path.commonpath([file.absolute() for file in files])
    splits, rests = defaultdict(list), defaultdict(set)
    for file in files:
        split, rest = _read_name(file.absolute().relative_to(root))
        splits[split].append(file)
        rests[split].add(rest)
    held_out = {rest for split in splits.keys() - {TRAIN, UNNAMED} for rest in rests[split]}
    others = rests[TRAIN] | rests[UNNAMED]
    if not held_out or not others:
        return {}
    # Among documents with all sorts of names, driving_test.txt is one more. test.txt is not, nor is
    # chats_test.jsonl beside chats.jsonl.
    is_clear = UNNAMED not in splits or () in held_out or not held_out.isdisjoint(others)
    return dict(splits) if is_clear else {}


def split_named(name: str, splits: Collection[str]) -> str | None:
    """The one of `splits` that `name` stands for: `validation` also finds val.bin."""
    synonyms = next((words for words in (_TRAIN_WORDS, *_HELD_OUT_WORDS) if name.lower() in words), ())
    return next((word for word in (name.lower(), *synonyms) if word in splits), None)


def _read_name(path: Path) -> tuple[str, tuple[str, ...]]:
    """The split of the outermost part that names one, and the other words of that part."""
    stem = re.sub(r"\.\w+(\.(gz|zstd?))?$", "", path.name, flags=re.IGNORECASE)
    for part in (*path.parts[:-1], stem):
        # The filler in 00000-of-00004, testset and TrainData says nothing.
        words = [bare for word in _WORD.findall(part.lower()) if (bare := _FILLER.sub("", word))]
        named = {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}
        if len(named) == 1:
            return named.pop(), tuple(word for word in words if word not in _SPLIT_OF_WORD)
    return UNNAMED, tuple(words)
