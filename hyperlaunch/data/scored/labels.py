"""The classes of labelled records: which there are, and which one a record names."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.data.cache import cached, stamp
from hyperlaunch.data.records.fields import (
    BadRecord,
    FieldNames,
    parsed_or_literal,
    shown,
    shown_name,
    whole_characters,
)
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.records.table_rows import TableRows
from hyperlaunch.data.sources.columnar import class_names
from hyperlaunch.data.sources.formats import COLUMNAR, format_of, place
from hyperlaunch.data.sources.records import read_records
from hyperlaunch.errors import InputError, did_you_mean

MOST_FOUND = 1_500
"""The run's config holds the classes, and a config has at most 2,000 values."""

_MOST_CHARS, _MOST_BYTES = 200, 512 * 1024  # of one name, and of all
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+([eE][-+]?[0-9]{1,2})?")
_GAP = re.compile(r"nan|null|n/a|#n/a|#[\w/]+[!?]", re.IGNORECASE)  # as tables and spreadsheets fill one
_BOOLEANS = ("false", "true")
_NO_CLASS = -1  # in a ClassLabel
_NAME_THEM = "name the classes in objective.labels"


def label_fields(fields: FieldsConfig) -> tuple[str, ...]:
    return (fields.label,) if fields.label else ("label", "labels")


def label_of(record: Any, fields: FieldsConfig) -> str:
    """In one spelling for all formats: 1, "1" and 1.0 are the same, and so are true and "TRUE"."""
    if not isinstance(record, dict):
        raise BadRecord(f"{shown(record)} is not a record. Write an object with a text and a label.")
    names = label_fields(fields)
    if (name := next((name for name in names if name in record), None)) is None:
        given = [shown_name(each) for each in record]
        fix = "Name yours with data.fields.label=NAME."
        raise BadRecord(
            f"the record has no field {names[0]}; it has {', '.join(given[:12]) or 'none'}."
            f"{did_you_mean(names[0], given)} "
            + ("For pairs of answers, use objective=reward." if fields.chosen in record else fix)
        )
    value = record[name]
    if value is None or not str(value).strip() or (isinstance(value, float) and math.isnan(value)):
        raise BadRecord(f"the field {shown_name(name)} is empty. Fill it in, or remove the record.")
    if not isinstance(parsed_or_literal(value), str | int | float):
        raise BadRecord(
            f"{shown_name(name)} is {shown(value)}, and a record has one class. Give it one name or number."
        )
    return _spelled(whole_characters(str(value)))


def _spelled(text: str) -> str:
    text = text.strip()
    if text.lower() in _BOOLEANS:
        return text.lower()
    # pandas writes 1.0 once a column has had a gap, and NumPy writes 1.0e+00.
    is_whole = _FRACTION.fullmatch(text) and "," not in text and float(text).is_integer()
    return str(int(float(text))) if is_whole else text


def names_in_file(file: Path, fields: FieldsConfig) -> list[str]:
    """Those of a ClassLabel column, for which the file's numbers stand."""
    return class_names(file, label_fields(fields)) if format_of(file) in COLUMNAR else []


class Classes:
    """A label is one of the `names`, or the number of one. `in_file` is what `names_in_file` gives."""

    def __init__(self, names: Sequence[str], in_file: Sequence[str] = ()) -> None:
        self._names, self._in_file = names, in_file
        self._numbers = {_spelled(name).casefold(): number for number, name in enumerate(names)}
        self._numbers |= {_spelled(name): number for number, name in enumerate(names)}
        # If the classes are called 1 to 5, a 0 is a mistake and not the first of them.
        self._takes_numbers = bool(in_file) or not any(map(_WHOLE.fullmatch, self._numbers))

    def number_of(self, label: str) -> int | None:
        """None for a record that its data set marks as having no class."""
        number = int(label) if _WHOLE.fullmatch(label) else None
        if self._in_file and number == _NO_CLASS:
            return None
        if number is not None and 0 <= number < len(self._in_file):
            label = _spelled(self._in_file[number])
        if (found := self._numbers.get(label, self._numbers.get(label.casefold()))) is not None:
            return found
        if label in _BOOLEANS and len(self._names) == 2:
            return _BOOLEANS.index(label)
        if number is not None and self._takes_numbers and 0 <= number < len(self._names):
            return number
        raise BadRecord(
            f"the label {shown(label)} is none of the classes {listed(self._names)}."
            f"{did_you_mean(label, self._names)} Correct it, or {_NAME_THEM}."
        )


def find_labels(files: Sequence[Path], fields: FieldsConfig, of_model: Sequence[str]) -> tuple[str, ...]:
    """The classes of these files, in the order of the head's outputs. `of_model` are a pretrained head's."""
    names = list(dict.fromkeys(name for file in files for name in names_in_file(file, fields)))
    if not names:
        places: dict[str, str] = {}
        for file in files:
            key = [stamp([file.absolute()]), plain(fields)]
            lines = cached("labels", key, partial(_first_lines, file, fields))[1]
            places = {label: place(file, line) for label, line in lines.items()} | places
        names = _in_order(places)
    if len(names) > MOST_FOUND or len(json.dumps(names)) > _MOST_BYTES:
        raise InputError(
            f"data.path has {len(names):,} classes, whose names are too much for the run's config. Check "
            f"data.fields.label. There may be {MOST_FOUND:,}, with names of {_MOST_BYTES // 1024} KiB in all."
        )
    are_its_numbers = names == [str(number) for number in range(len(of_model))]
    if of_model and (are_its_numbers or _folded(names) <= _folded(of_model)):
        return tuple(of_model)
    if len(names) < 2:
        found = f"only the label {shown(names[0])}" if names else "no labelled record"
        raise InputError(f"data.path has {found}. Add records of another class, or {_NAME_THEM}.")
    return tuple(names)


def refuse_other_order(names: Sequence[str], of_head: Sequence[str], owner: str) -> None:
    """A head that has learned these very classes would start by giving each the name of another."""
    ours, theirs = ([name.casefold() for name in each] for each in (names, of_head))
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise InputError(
            f"objective.labels has the classes of {owner} in another order, and its head has learned them as "
            f"{listed(of_head)}. Use that order."
        )


def listed(names: Sequence[str]) -> str:
    """For a terminal, which a name must not drive."""
    first = [name if name.isprintable() else ascii(name) for name in names[:8]]
    return ", ".join(first) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def _folded(names: Iterable[str]) -> set[str]:
    return {_spelled(name).casefold() for name in names}


def _first_lines(file: Path, fields: FieldsConfig, _folder: Path) -> dict[str, int]:
    rows = TableRows(fields, Findings()) if format_of(file) in COLUMNAR else None
    # A CSV file's header is told by any name that is read, so one that lacks the label is still found.
    wanted = [*label_fields(fields), *(() if rows else FieldNames(fields).all)]
    lines: dict[str, int] = {}
    for line, record in read_records(file, wanted, lambda count: None):
        try:
            lines.setdefault(label_of(rows.record(record) if rows else record, fields), line)
        except BadRecord as error:
            raise InputError(f"{place(file, line)}: {error}") from None
        if len(lines) > MOST_FOUND:
            raise InputError(
                f"{file} has over {MOST_FOUND:,} labels, the most classes that a run takes. Check "
                "data.fields.label."
            )
    return lines


def _in_order(places: dict[str, str]) -> list[str]:
    """`places` says where each label first occurs. Numbers that begin at 0 are the outputs' own."""

    def refusal(label: str, problem: str) -> InputError:
        return InputError(f"{places[label]}: the label {shown(label)} {problem}, or {_NAME_THEM}.")

    numbers = sorted(int(label) for label in places if _WHOLE.fullmatch(label))
    if len(numbers) == len(places):
        is_from_zero = numbers[:1] == [0] and numbers[-1] < MOST_FOUND
        return [str(number) for number in (range(numbers[-1] + 1) if is_from_zero else numbers)]
    names = sorted(label for label in places if not _WHOLE.fullmatch(label))
    if fraction := next(filter(_FRACTION.fullmatch, names), None):
        raise refusal(fraction, "is no whole number, and objective=classify does no regression. Round it")
    if gap := next(filter(_GAP.fullmatch, names), None):
        raise refusal(gap, "seems to stand for a missing one. Fill it in, remove the record")
    if len(longest := max(names, key=len)) > _MOST_CHARS:
        raise refusal(longest, "is more like a text than a name. Check data.fields.label")
    if numbers:
        raise refusal(names[0], f"is a name, and {places[str(numbers[0])]} has a number. Use one kind")
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise refusal(name, f"differs only in case from {shown(other)} at {places[other]}. Use one")
    return names
