"""The table of published models in the manual. A layout that has not been tried has an empty cell."""

from pathlib import Path

from tests.published import PUBLISHED

Row = dict[str, str]  # a word for each layout
COLUMNS = ("compiled", "lora", "fsdp", "pp", "tp", "cp", "ep")
_MANUAL = Path(__file__).parents[2] / "docs/models.md"
_START, _END = "<!-- families -->\n", "<!-- end of families -->\n"


def markdown(rows: dict[str, Row], layouts: list[str]) -> str:
    heads = ["model", "`model_type`", *layouts]
    lines = [heads, ["---"] * len(heads)]
    for family, row in rows.items():
        model_type = PUBLISHED[family]["model_type"] if family in PUBLISHED else family
        lines.append([family, f"`{model_type}`", *(row.get(layout, "") for layout in layouts)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def update_manual(rows: dict[str, Row]) -> None:
    """The cells that `rows` lacks keep their results."""
    before, rest = _MANUAL.read_text().split(_START)
    table, after = rest.split(_END)
    earlier: dict[str, Row] = {}
    for line in table.splitlines()[2:]:
        family, _, *words = (cell.strip() for cell in line[1:-1].split("|"))
        earlier[family] = dict(zip(COLUMNS, words, strict=True))
    tried = [family for family in PUBLISHED if family in earlier or family in rows]
    merged = {family: earlier.get(family, {}) | rows.get(family, {}) for family in tried}
    _MANUAL.write_text(before + _START + markdown(merged, list(COLUMNS)) + _END + after)
