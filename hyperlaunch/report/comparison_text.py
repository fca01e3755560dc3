"""A comparison for the terminal."""

from itertools import pairwise

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from hyperlaunch.report.charts import Chart, label
from hyperlaunch.report.comparison import Comparison, Table

_COLORS = ("blue", "yellow", "green", "red", "magenta", "cyan", "dark_orange", "purple", "grey58")
_HEIGHT = 12
# A Braille character is a grid of dots, two wide and four high. These are their bits, by row and column.
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))


def print_comparison(comparison: Comparison) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    _print_table(console, comparison.results)
    console.print()
    if comparison.sampling:
        _print_table(console, comparison.sampling)
        console.print()
    if comparison.differences:
        _print_table(console, comparison.differences)
    elif len(comparison.names) > 1:
        console.print("No key differs, apart from run.dir.")
    for chart in comparison.main_charts:
        console.print()
        _print_chart(console, chart)
    for number, kinds in comparison.answers.items():
        latest = kinds[0][-1]
        console.print(f"\nRun {number}: {latest.title} at step {latest.step}", style="bold")
        console.print(*latest.lines(console.encoding, num_prompts=2), sep="\n")
    if comparison.notes:
        console.print("", *comparison.notes, sep="\n")


def _print_table(console: Console, table: Table) -> None:
    """No cell is cut or folded, so that a narrow terminal or a pipe loses nothing."""
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        console.print("  ".join(cells).rstrip(), style="bold" if row is table[0] else None)


def _print_chart(console: Console, chart: Chart) -> None:
    """With colours, the curves are lines of dots. Without, each is drawn with its run's number."""
    numbers = [number for number in chart.curves if number <= len(_COLORS)]
    legend = [Text(f"  run {number}", _COLORS[number - 1]) for number in numbers]
    rest = "  (--html draws the others too)" if len(numbers) < len(chart.curves) else ""
    console.print(Text.assemble((chart.title, "bold"), *legend, rest))

    in_color = console.color_system is not None and not console.no_color and console.encoding == "utf-8"
    labels = {0: label(chart.high), _HEIGHT - 1: label(chart.low)}
    margin = max(map(len, labels.values()))
    width = max(min(console.width, 100) - margin - 3, 20)
    dots: dict[tuple[int, int], int] = {}
    drawn_by: dict[tuple[int, int], int] = {}
    for number in numbers:
        for x, y in _line(chart, number, 2 * width, 4 * _HEIGHT):
            cell = (y // 4, x // 2)
            dots[cell] = dots.get(cell, 0) | _DOTS[y % 4][x % 2]
            drawn_by[cell] = number
    for row in range(_HEIGHT):
        line = Text(f"{labels.get(row, ''):>{margin}} |")
        for cell in ((row, column) for column in range(width)):
            if cell not in dots:
                line.append(" ")
            else:
                number = drawn_by[cell]
                line.append(chr(0x2800 + dots[cell]) if in_color else str(number), _COLORS[number - 1])
        line.rstrip()
        console.print(line)
    console.print(f"{'':{margin}} +{'-' * width}")
    console.print(f"{'':{margin}}  0{f'step {chart.last_step:,}':>{width - 1}}")


def _line(chart: Chart, number: int, width: int, height: int) -> list[tuple[int, int]]:
    """The dots of a curve on a grid, with y downwards."""
    corners = [(x * (width - 1), (1 - y) * (height - 1)) for x, y in chart.points(number, width // 2)]
    dots = corners[-1:]
    for (x, y), (next_x, next_y) in pairwise(corners):
        length = int(max(abs(next_x - x), abs(next_y - y))) + 1
        dots += [(x + (next_x - x) * i / length, y + (next_y - y) * i / length) for i in range(length)]
    return [(round(x), round(y)) for x, y in dots]
