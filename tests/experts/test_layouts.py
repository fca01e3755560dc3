"""Mixtures on real ranks against one plain process: every gradient, so that no wrong scale can hide."""

import pytest
import torch

from tests.experts.mixtures import DEEPSEEK, SOFTMAX, Wayward, built_in, ep, own, with_layers
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import slow
from tests.ranks import on_ranks

pytestmark = pytest.mark.ranks
FULL = {"recompute": {"policy": "full"}, "fsdp": {"reshard_after_forward": True}}
ON_TWO = {
    "fsdp alone": built_in(shape=SOFTMAX),
    "gather": built_in(ep()),
    "all-to-all": built_in(ep("all_to_all", **FULL), DEEPSEEK, packed=True),
    "without fsdp": built_in(ep(fsdp={"enabled": False}, recompute={"policy": "selective"})),
    "tp": built_in({"tp": {"size": 2}}, DEEPSEEK),
    "cp, padded": built_in({"cp": {"size": 2}}, length=15),
    "an expert's rows are sharded": own(num_experts=3, activation="gelu_tanh"),
    "no gate": own(ep(), activation="relu2"),
    **{
        f"repeated and empty choices, {name}": Case(keys, with_layers, {"kind": Wayward}, {})
        for name, keys in {"local": {}, "gathered": ep(), "all-to-all": ep("all_to_all")}.items()
    },
    **{
        f"{name}, by {mode}": own(ep(mode), **shape)
        for mode in ("all_gather", "all_to_all")
        for name, shape in {
            "all to one expert": {"choices": 1, "favoured": [3]},
            "all to one rank": {"favoured": [0, 1]},
        }.items()
    },
}
ON_FOUR = {
    "fewer experts than peers": own(ep(), num_experts=2, choices=1),
    "ep=4": built_in(ep("all_to_all", 4), DEEPSEEK, micro=1),
    "hybrid": built_in(ep(fsdp={"replicas": 2}), micro=1),
    "zero bubble": built_in(ep("all_to_all", pp={"stages": 2, "schedule": "zero_bubble"})),
    "tp": built_in(ep(tp={"size": 2}, **FULL), packed=True),
    "cp": built_in(ep("all_to_all", cp={"size": 2}), DEEPSEEK),
}
ON_FOUR["fewer experts than peers"].micro = 1
USUAL = ("all-to-all", "repeated and empty choices, gathered", "all to one expert, by all_gather")
COMPILED = {
    mode: built_in(ep(mode, inductor={"mode": "regional"}, **FULL), DEEPSEEK)
    for mode in ("all_gather", "all_to_all")
}


@pytest.mark.parametrize(
    ("size", "cases", "shared_memory"),
    [
        (2, {name: ON_TWO[name] for name in USUAL}, True),
        slow(2, {name: case for name, case in ON_TWO.items() if name not in USUAL}, True),
        slow(4, ON_FOUR, True),
        slow(2, COMPILED, False),
    ],
    ids=["two", "more on two", "four", "compiled, between machines"],
)
def test_each_layout_gives_the_gradients_of_one_process(size, cases, shared_memory):
    outcomes = on_ranks(size, run_cases, cases, shared_memory=shared_memory)[0]
    for name, case in cases.items():
        try:
            assert_matches(outcomes[name], case.reference())
        except AssertionError as error:
            error.add_note(f"in the case {name}")
            raise
        for weight in ("gate_up", "down") if "all to one expert" in name else ():
            assert torch.count_nonzero(outcomes[name][2][f"layers.0.{weight}"][:3]) == 0
