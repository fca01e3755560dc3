"""A comparison as one HTML page, which loads nothing else."""

from pathlib import Path

import jinja2

from hyperlaunch.data.printable import printable
from hyperlaunch.report.answers import shortened
from hyperlaunch.report.charts import label, ticks
from hyperlaunch.report.comparison import Comparison

_MOST_CHARS = 4000  # of a prompt or an answer


def comparison_page(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["as_text"] = lambda text: printable(shortened(text, _MOST_CHARS).expandtabs(4))
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    return environment.from_string(template).render(comparison=comparison, ticks=ticks, label=label)
