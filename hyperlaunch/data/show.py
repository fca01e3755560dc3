"""`hyperlaunch data show`: the first training sequences, as the model gets them."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from hyperlaunch.config.job import DataSpec
from hyperlaunch.data.custom_dataset import DatasetSamples
from hyperlaunch.data.load import Data
from hyperlaunch.data.pictures.gallery import PICTURES, pictures_in
from hyperlaunch.data.printable import printable
from hyperlaunch.data.prompts import PromptSamples
from hyperlaunch.data.samples import IGNORED
from hyperlaunch.data.scored.rows import ScoredSamples
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.errors import InputError


def show(
    spec: DataSpec,
    data: Data,
    pretrained_dir: Path | None,
    count: int,
    console: Console,
    name_document: Callable[[int], str],
) -> None:
    """Print `count` sequences. Everything goes out as `Text`, so nothing in the data is read as markup."""
    if isinstance(data.train, DatasetSamples):
        raise InputError(
            f"data show prints text, and {data.train.dataset.given} gives tensors. Print those yourself."
        )
    has_text = data.tokenizer_name is not None
    files = find_tokenizer(spec.config, pretrained_dir)
    pieces = load_tokenizer(files).pieces if has_text or files.main or spec.config.tokenizer else []
    marks = ("\u27e6", "\u27e7") if console.encoding.startswith("utf") else ("{{", "}}")

    def say(text: str | Text, style: str = "") -> None:
        line = Text(printable(text, console.encoding), style) if isinstance(text, str) else text
        console.print(line, soft_wrap=True)

    for note in data.notes:
        say(note, "yellow")
    held_out = f", {len(data.eval):,} to evaluate on" if data.eval else ""
    if isinstance(data.train, PromptSamples):
        say(f"Prompts: {len(data.train):,} to train on{held_out}. The model goes on from the end of each.")
        for index in range(count):
            for text, style in _prompt_lines(data, index, pieces):
                say(text, style)
        return
    say(f"Sequences of {spec.seq_len:,} tokens: {len(data.train):,} to train on{held_out}.")
    if trees := data.describe_trees():
        say(f"Trees {trees}. A branch goes on from the position before its first.")
    if isinstance(data.train, ScoredSamples):
        for index in range(count):
            for text, style in _scored_lines(data.train, index, pieces, name_document):
                say(text, style)
        return
    say(f"The loss counts the tokens between {marks[0]} and {marks[1]}.")
    for index in range(count):
        batch = data.train.batch(range(index, index + 1))
        tokens, labels = batch.tokens[0], batch.labels[0]
        pictures = _marks_of_pictures(data, data.train.arrays([index])[PICTURES][0]) if data.gallery else {}
        positions = np.arange(len(tokens)) if batch.positions is None else batch.positions[0]
        starts = np.flatnonzero(np.diff(positions, prepend=0) != 1).tolist()
        # Padding is told from a document by having no label, never by its token.
        spans = [(a, b) for a, b in pairwise([*starts, len(tokens)]) if (labels[a:b] != IGNORED).any()]
        if batch.positions is None:
            spans = [(0, int(np.flatnonzero(labels != IGNORED)[-1]) + 1)]
        counted, padding = int((labels != IGNORED).sum()), len(tokens) - spans[-1][1]
        say(f"\nSequence {index + 1}: {counted:,} tokens counted, {padding:,} of padding", "bold")
        for number, (a, b) in enumerate(spans, 1):
            if batch.positions is not None:
                what = name_document(number) + (", a branch" if positions[a] else "")
                say(f"--- {what}, positions {positions[a]} to {positions[b - 1]}", "cyan")
            line = Text()
            shown = [pictures.get(place, token) for place, token in enumerate(tokens[a:b].tolist(), a)]
            for is_counted, ids in _stretches(shown, labels[a:b].tolist()):
                text = printable(_spell(ids, pieces), console.encoding)
                for mark in marks:
                    text = text.replace(mark, "".join(f"\\u{ord(letter):04x}" for letter in mark))
                line.append(text.join(marks) if is_counted else text, "green" if is_counted else "dim")
            say(line)


def _prompt_lines(data: Data, index: int, pieces: Sequence[bytes]) -> Iterator[tuple[str, str]]:
    """Each with its style."""
    assert isinstance(data.train, PromptSamples)
    prompt = data.train.prompt(data.train.row_numbers([index])[0] or 0)
    pictures = _marks_of_pictures(data, prompt.picture_numbers)
    yield f"\nPrompt {index + 1}: {len(prompt.ids):,} tokens, from {prompt.place}", "bold"
    yield _spell([pictures.get(place, token) for place, token in enumerate(prompt.ids)], pieces), ""
    for name, value in prompt.columns.items():
        yield f"--- {name}: {json.dumps(value, ensure_ascii=False)}", "cyan"


def _scored_lines(
    samples: ScoredSamples, index: int, pieces: Sequence[bytes], name_document: Callable[[int], str]
) -> Iterator[tuple[str, str]]:
    """Each with its style."""
    tokens, labels, positions = (
        samples.arrays([index])[name][0] for name in ("tokens", "labels", "positions")
    )
    (length,) = samples.lengths(samples.row_numbers([index]))
    yield f"\nSequence {index + 1}: {len(tokens) - length:,} tokens of padding", "bold"
    starts = np.flatnonzero(np.diff(positions[:length], prepend=0) != 1).tolist()
    for number, (a, b) in enumerate(pairwise([*starts, length]), 1):
        place = a + int(labels[a:b].argmax())
        what = name_document(number) + (f", a branch from position {positions[a]}" if positions[a] else "")
        label = f": {samples.label_names[labels[place]]}" if samples.label_names else ""
        yield f"--- {what}, scored at position {positions[place]}{label}", "cyan"
        yield _spell(tokens[a:b].tolist(), pieces), ""


def _marks_of_pictures(data: Data, numbers: np.ndarray) -> dict[int, bytes]:
    """What is shown in place of each token of a picture: one mark for all of them."""
    marks: dict[int, bytes] = {}
    if data.gallery is None:
        return marks
    for number, places in pictures_in(numbers):
        picture, (first, last) = data.gallery[number], places[[0, -1]].tolist()
        size = f"{picture.width} x {picture.height}"
        marks |= dict.fromkeys(range(first, last + 1), b"")
        marks[first] = f"[picture of {size} pixels: {picture.num_features:,} tokens]".encode()
    return marks


def _stretches(tokens: list[int | bytes], labels: list[int]) -> Iterator[tuple[bool, list[int | bytes]]]:
    """A token is counted when it is the label of the one before. The last label is no input."""
    flags = [False, *(label != IGNORED for label in labels)]
    flagged = list(zip(flags, [*tokens, labels[-1]], strict=True))
    for flag, group in groupby(flagged if flags[-1] else flagged[:-1], key=lambda pair: pair[0]):
        yield flag, [token for _, token in group]


def _spell(ids: list[int | bytes], pieces: Sequence[bytes]) -> str:
    spelled = (x if isinstance(x, bytes) else pieces[x] if x < len(pieces) else b" %d" % x for x in ids)
    return b"".join(spelled).decode(errors="backslashreplace")
