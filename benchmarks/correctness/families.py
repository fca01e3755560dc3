"""Which families of `transformers` train by `model.pretrained` alone, and compute what the library does.

    python -m benchmarks families --write                    every dense, decoder-only family
    python -m benchmarks families --mixtures                 mixtures of experts, on 2 and 4 ranks
    python -m benchmarks families gemma2 gpt2 --layouts fsdp

For each, a tiny random checkpoint takes 3 steps of unclipped SGD on 2 CPU ranks, and is exported. The losses
and the exported weights are compared with those of `transformers` in one process, which runs each document
alone. `tp` and `cp` train on packed documents too, if `packed` is tried before them and works. It prints
Markdown, and fails if a family gives a wrong result or crashes.
"""

import argparse
import sys

import transformers
from transformers.models.auto import modeling_auto

from benchmarks.harness.family_table import Row, markdown, update_manual
from tests.family_trial import EXPERT_LAYOUTS, LAYOUTS, MIXTURES, try_family


def dense_families() -> list[str]:
    families = []
    for family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        is_encoder = family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        try:
            config = transformers.AutoConfig.for_model(family)
            fields = config.get_text_config().to_dict()
        except Exception:  # It has no default config, or several text models.
            continue
        has_experts = any("expert" in name and value and value != 1 for name, value in fields.items())
        if not (is_encoder or has_experts or "moe" in family or config.is_encoder_decoder):
            families.append(family)
    return families


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="values of model_type")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS | EXPERT_LAYOUTS)
    parser.add_argument("--mixtures", action="store_true", help="mixtures of experts, with ep.size=2")
    parser.add_argument("--write", action="store_true", help="put these families' results in docs/models.md")
    args = parser.parse_args()
    args.layouts = args.layouts or list(EXPERT_LAYOUTS if args.mixtures else LAYOUTS)
    if args.write and args.layouts != list(LAYOUTS):
        parser.error("--write needs every layout")
    rows: dict[str, Row] = {}
    for family in args.families or (MIXTURES if args.mixtures else dense_families()):
        outcomes = try_family(family, args.layouts)
        rows[family] = tuple(word for word, _ in outcomes.values())
        reasons = [f"    {layout}: {reason}" for layout, (_, reason) in outcomes.items() if reason]
        print(f"{family}: {' '.join(rows[family])}", *reasons, sep="\n", file=sys.stderr, flush=True)
        if args.write:
            update_manual({family: rows[family]}, args.layouts)
    print(markdown(rows, args.layouts))
    return int(any(word in row for row in rows.values() for word in ("wrong", "crashed")))


if __name__ == "__main__":
    sys.exit(main())
