"""Advice leads somewhere: every key, value and command that a text in the source names is accepted."""

import ast
import re
from pathlib import Path

import pytest

import hyperlaunch
from hyperlaunch.cli.commands import COMMANDS
from hyperlaunch.config.overrides import parse_value
from hyperlaunch.config.places import group_files
from hyperlaunch.config.schema.table import GROUPS, KEYS, SECTIONS
from hyperlaunch.config.settings import Origin, Setting, expand, find_key
from hyperlaunch.errors import InputError

PACKAGE = Path(hyperlaunch.__file__).parent
FILLED_IN = "\0"  # stands for a field of an f-string
STARTS = "|".join(sorted({name.partition(".")[0] for name in KEYS}))
MENTION = re.compile(
    rf"(?<![\w./\0<-])(?P<name>(?:{STARTS})(?:\.[\w\0]+)*)(?![\w/(])(?:=(?P<value>\[[^\]]*\]|[^\s,;`)]+))?"
)
FILE_OR_MODULE = re.compile(r".*\.(safetensors|jsonl?|yaml|py|html|bin)|model\.layers\..*")
PLACEHOLDER = re.compile(r"\0|\{\w+\}|\.\.\.|\b[A-Z]+\b")


def texts(source):
    """Each string that has several words and is no docstring, with its line."""
    nodes = list(ast.walk(ast.parse(source)))
    skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.JoinedStr | ast.Constant) and node not in skipped:
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(str(x.value) if isinstance(x, ast.Constant) else FILLED_IN for x in parts)
            if " " in text or "=" in text:
                yield node.lineno, text


def check_mention(name, value):
    if name in SECTIONS and name not in GROUPS:
        return
    if name in GROUPS:
        if value and value not in group_files(name):
            raise InputError(f"there is no {name}={value}")
    elif not value:
        find_key(name)
    else:
        for setting in expand(name, parse_value(name, value), Origin()):
            if isinstance(setting, Setting) and setting.key.name == name:
                setting.key.convert(setting.value)


def faults(source):
    for line, text in texts(source):
        for command in re.findall(r"`hyperlaunch ([a-z]+)[ `]", text):
            if command not in COMMANDS:
                yield f"{line}: there is no command {command}"
        for name, value in MENTION.findall(text):
            if FILLED_IN in name or FILE_OR_MODULE.fullmatch(name):
                continue
            try:
                check_mention(name, "" if PLACEHOLDER.search(value) else value.rstrip(".:"))
            except InputError as error:
                yield f"{line}: {error}"


@pytest.mark.long
def test_what_the_source_suggests_is_accepted():
    files = sorted(PACKAGE.rglob("*.py"))
    assert [
        f"{file.relative_to(PACKAGE)}:{fault}" for file in files for fault in faults(file.read_text())
    ] == []


@pytest.mark.parametrize(
    "advice",
    [
        "Set train.seq_length.",
        "Use recompute.policy=all, or {other}.",
        "Add data.allow_dropped=[pictures].",
        "Use tp.size=0.",
        "Use objective=kto.",
        "Lower train.batch={size}.",
        "Run `hyperlaunch merge RUN`.",
    ],
)
def test_advice_that_leads_nowhere_is_found(advice):
    assert len(list(faults(f'say(f"{advice}")'))) == 1
