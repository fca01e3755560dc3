"""Each way of writing attention computes, on each axis and in each `cp.mode`, what plain PyTorch does."""

from functools import cache
from itertools import cycle

import pytest

from tests.attention_models import WAYS, Transformer, dropped
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import in_two_groups
from tests.ranks import on_ranks

pytestmark = pytest.mark.ranks
MODES = ("all_gather", "all_to_all", "ring")
CHUNKED = {"loss": {"chunk_mb": 0.01}}


def case(way, keys, packed=True, length=18, **shape):
    shape = {"way": way, "num_layers": 2 if "pp" in keys else 1, **shape}
    return Case(keys, Transformer, shape, plan={}, rows=4, length=length, packed=packed)


def split(mode, size=2, **keys):
    return {"cp": {"size": size, "mode": mode}, **keys}


CASES = {
    2: {
        **{f"{way}, unpacked": case(way, CHUNKED, packed=False) for way in list(WAYS)[::2]},
        **{f"{way}, tp": case(way, {"tp": {"size": 2}, **CHUNKED}) for way in WAYS},
        **{f"{way}, ring": case(way, split("ring")) for way in WAYS},
        **{f"{way}, {mode}": case(way, split(mode)) for way, mode in zip(WAYS, cycle(MODES[:2]))},
        **{f"{way}, pp": case(way, {"pp": {"stages": 2}}) for way in ("flex", "flex from the batch")},
        **{f"recomputed {mode}": case("sinks", split(mode, recompute={"policy": "full"})) for mode in MODES},
        "selective ring": case("causal", split("ring", recompute={"policy": "selective"}), packed=False),
        "one key head, tp": case("window", {"tp": {"size": 2}}, key_heads=1),
        "one key head, all_to_all": case("causal", split("all_to_all"), key_heads=1),
    },
    4: {
        **{f"{mode} x tp": case("learned slopes", split(mode, tp={"size": 2})) for mode in MODES},
        "ring x pp": case("flex_table", split("ring", pp={"stages": 2})),
        "ring of 4": case("chunks", split("ring", 4), length=27),
        "ring of 4, unpacked": case("flex with sums", split("ring", 4), packed=False, length=27),
        "a halo from several ranks": case("soft cap", split("ring", 4), packed=False, length=16),
        "more ranks than key heads": case("causal", {"tp": {"size": 4}}, length=16),
        "fused weights, tp x fsdp": case("causal", {"tp": {"size": 2}}),
    },
}


USUAL = (
    "flex, tp",
    "sinks, ring",
    "window, all_gather",
    "flex from the batch, pp",
    "one key head, all_to_all",
)


@cache
def outcomes(size, is_usual):
    cases = {name: case for name, case in CASES[size].items() if (name in USUAL) == is_usual}
    return on_ranks(size, run_cases, cases)[0]


@pytest.mark.parametrize(
    ("size", "name"),
    [
        *((2, name) for name in USUAL),
        *(
            pytest.param(size, name, marks=pytest.mark.slow(shares=size))
            for size in CASES
            for name in CASES[size]
            if name not in USUAL
        ),
    ],
)
def test_matches_plain_pytorch(size, name):
    assert_matches(outcomes(size, name in USUAL)[name], CASES[size][name].reference())


@pytest.mark.parametrize("names", in_two_groups(("tp", *MODES), "ring"))
def test_attentions_dropout_is_the_same_on_every_layout(names):
    layouts = {"fsdp": {}, "tp": {"tp": {"size": 2}}, **{mode: split(mode) for mode in MODES}}
    found = on_ranks(2, run_cases, {name: case(dropped, layouts[name]) for name in ("fsdp", *names)})[0]
    loss, _, gradients = found.pop("fsdp")
    assert abs(loss - case("causal", {}).reference()[0]) > 1e-3
    for outcome in found.values():
        assert_matches(outcome, (loss, gradients))
