"""Which published models train by `model.pretrained` alone, and compute what `transformers` does.

    python -m benchmarks families --write                          all of tests/published.py, into the manual
    python -m benchmarks families "Gemma 3n" --layouts lora tp
    python -m benchmarks families gpt2 --layouts fsdp packed       any model_type, by its default config

A tiny random checkpoint takes 3 steps of unclipped SGD on CPUs, and is exported. The losses and the exported
weights are compared with those of `transformers` in one process, which runs each document alone. It prints
Markdown, and fails if a family gives a wrong result or crashes.
"""

import argparse
import json
import sys

from benchmarks.harness.family_table import COLUMNS, Row, markdown, update_manual
from tests.family_trial import ALONE, EXPERT_LAYOUTS, LAYOUTS, try_family
from tests.published import PUBLISHED


def usual_layouts(family: str) -> list[str]:
    has_experts = "_experts" in json.dumps(PUBLISHED.get(family))
    return [layout for layout in COLUMNS if has_experts or layout not in EXPERT_LAYOUTS]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="names in tests/published.py, or values of model_type")
    parser.add_argument("--layouts", nargs="+", choices=ALONE | LAYOUTS | EXPERT_LAYOUTS)
    parser.add_argument("--write", action="store_true", help="put these results in docs/models.md")
    args = parser.parse_args()
    if args.write and (set(args.families) - set(PUBLISHED) or set(args.layouts or ()) - set(COLUMNS)):
        parser.error(f"--write takes only published models, and the layouts {', '.join(COLUMNS)}")
    rows: dict[str, Row] = {}
    for family in args.families or PUBLISHED:
        outcomes = try_family(family, args.layouts or usual_layouts(family))
        rows[family] = {layout: word for layout, (word, _) in outcomes.items()}
        reasons = [f"    {layout}: {reason}" for layout, (_, reason) in outcomes.items() if reason]
        print(f"{family}: {' '.join(rows[family].values())}", *reasons, sep="\n", file=sys.stderr, flush=True)
        if args.write:
            update_manual({family: rows[family]})
    print(markdown(rows, args.layouts or list(COLUMNS)))
    return int(any(word in ("wrong", "crashed") for row in rows.values() for word in row.values()))


if __name__ == "__main__":
    sys.exit(main())
