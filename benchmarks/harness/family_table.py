"""The table of families in the manual. Families with the same results share a line."""

from collections import defaultdict
from pathlib import Path

import transformers

Row = tuple[str, ...]  # what the reference is, and then a word for each layout
_MANUAL = Path(__file__).parents[2] / "docs/models.md"
_START, _END = "<!-- families -->\n", "<!-- end of families -->\n"
_UNTRIED = ("none",)


def markdown(rows: dict[str, Row], layouts: list[str]) -> str:
    groups: dict[Row, list[str]] = defaultdict(list)
    for family, row in sorted(rows.items()):
        groups[row].append(family)
    heads = [
        "mixes tokens by",
        *layouts,
        "count",
        f"`model_type` in `transformers` {transformers.__version__}",
    ]
    lines = [heads, ["---"] * len(heads)]
    for row in sorted(groups, key=lambda row: (row == _UNTRIED, row[0], -len(groups[row]), row)):
        words = ["untried", *[""] * len(layouts)] if row == _UNTRIED else row
        lines.append([*words, str(len(groups[row])), ", ".join(groups[row])])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def update_manual(rows: dict[str, Row], layouts: list[str]) -> None:
    """The families that `rows` lacks keep their results."""
    before, rest = _MANUAL.read_text().split(_START)
    table, after = rest.split(_END)
    earlier: dict[str, Row] = {}
    for line in table.splitlines()[2:]:
        *words, _, families = (cell.strip() for cell in line.strip("|").split("|"))
        earlier |= dict.fromkeys(families.split(", "), _UNTRIED if words[0] == "untried" else tuple(words))
    _MANUAL.write_text(before + _START + markdown(earlier | rows, layouts) + _END + after)
