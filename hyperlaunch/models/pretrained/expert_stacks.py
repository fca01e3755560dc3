"""Most checkpoints hold a matrix for each expert, and a model holds them stacked. No torch."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping

_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
# For each stack, the names that its parts have in most families and in Mixtral, in the order of their rows.
PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",), ("w3",)),  # of experts that have no gate
    "down_proj": (("down_proj",), ("w2",)),
}


def part_names(stack: str, num_experts: int, as_in_mixtral: bool) -> list[list[str]]:
    path, _, name = stack.rpartition(".")
    return [
        [f"{path}.{expert}.{part}.weight" for part in PARTS[name][as_in_mixtral]]
        for expert in range(num_experts)
    ]


def find_stacks(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[list[str]]]:
    """For each stack that the tensors make up, the names of each expert's parts."""
    counts: dict[str, int] = defaultdict(int)
    for found in filter(None, map(_OF_AN_EXPERT.fullmatch, shapes)):
        counts[found[1]] = max(counts[found[1]], int(found[2]) + 1)
    stacks = {}
    for path, count in counts.items():
        for name, as_in_mixtral in itertools.product(PARTS, (False, True)):
            if name == "up_proj" and f"{path}.gate_up_proj" in stacks:
                continue
            names = part_names(f"{path}.{name}", count, as_in_mixtral)
            sizes = {shapes.get(each, ()) for expert in names for each in expert}
            if len(sizes) == 1 and len(sizes.pop()) == 2:
                stacks[f"{path}.{name}"] = names
    return stacks
