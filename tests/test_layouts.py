"""Every layout computes what one process would: real ranks against plain eager PyTorch."""

import math
from functools import cache
from itertools import combinations, product

import pytest
import torch

from hyperlaunch.config.schema.pass_config import OPTIONAL_PASSES
from hyperlaunch.distributed.world import World
from hyperlaunch.models import shift
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import axes_for
from tests.ranks import on_ranks
from tests.zoo import SHIFTS, Gpt, Mixing, offsets, shift_model

pytestmark = pytest.mark.ranks

RESHARD = {"fsdp": {"reshard_after_forward": True}}
CHUNKED = {"loss": {"chunk_mb": 0.007}}
TP, CP, PP = {"tp": {"size": 2}}, {"cp": {"size": 2}}, {"pp": {"stages": 2}}
RINGS = {"tp": {"size": 2, "rings": True}}
LARGE_EMBEDDING = {"vocab_size": 100_001}  # which is read where its rows lie
GPT = {"make": Gpt, "plan": dict(Gpt.PLAN)}
SHIFT = {"make": shift_model, "plan": shift.PARALLEL_PLAN}
SWITCHES = {
    "default": Case(),
    "one micro-batch": Case(rows=6, micro=1),
    "reshard": Case(RESHARD),
    "reshard, reduce once": Case({"fsdp": {"reshard_after_forward": True, "reduce_once": True}}),
    "no fsdp": Case({"fsdp": {"enabled": False}}),
    "no bucketing": Case({"bucketing": {"enabled": False}}),
    "no overlap": Case({"overlap": {"enabled": False}}),
    "no optional pass": Case({"passes": {"disable": list(OPTIONAL_PASSES)}}),
    "chunked loss": Case(CHUNKED),
    "packed": Case(packed=True),
    "all projections joined": Case(shape={"dim": 48, "num_kv_heads": 4, "ffn_dim": 48, "qkv_bias": True}),
    "few tokens count": Case(
        {"loss": {"chunk_mb": 0.1}}, rows=6, micro=1, length=96, counted=(0, 0, 3, 70, 96, 1)
    ),
    "own model": Case(shape={"custom": True}, **GPT),
}
RECOMPUTATION = {
    "selective": Case({"recompute": {"policy": "selective"}, **RESHARD}),
    "full": Case({"recompute": {"policy": "full"}}),
    "budget": Case({"recompute": {"budget_mb": 0.09}}),
}


def schedules(stages, num_layers, **options):
    chunks = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zero_bubble": 1}
    return {
        f"{name} on {stages}": Case(
            {"pp": {"stages": stages, "schedule": name, "chunks": count}},
            shape={"num_layers": max(num_layers, stages * count)},
            **options,
        )
        for name, count in chunks.items()
    }


def shifts(size, length):
    ways = [*SHIFTS, "long rotate", "dilated", "assigned", "difference"]
    return {way: Case({"cp": {"size": size}}, Mixing, {"way": way}, rows=2, length=length) for way in ways}


# Any two values of different columns, the variant aside, meet in some row.
PAIRWISE = [
    # axis, variant, recompute.policy, packed, chunked loss, length
    ("fsdp", {"reshard_after_forward": True}, "none", True, True, 15),
    ("fsdp", {"enabled": False}, "selective", False, False, 16),
    ("fsdp", {"reshard_after_forward": True, "reduce_once": True}, "full", True, False, 16),
    ("tp", {"size": 2}, "none", False, True, 16),
    ("tp", {"size": 2}, "selective", True, False, 15),
    ("tp", {"size": 2, "rings": True}, "full", False, False, 15),
    ("cp", {"size": 2, "mode": "ring"}, "none", True, False, 16),
    ("cp", {"size": 2, "mode": "all_gather"}, "selective", False, True, 15),
    ("cp", {"size": 2, "mode": "all_to_all"}, "full", True, True, 16),
    ("pp", {"stages": 2, "schedule": "interleaved", "chunks": 2}, "none", False, False, 15),
    ("pp", {"stages": 2, "schedule": "gpipe"}, "selective", True, True, 16),
    ("pp", {"stages": 2, "schedule": "zero_bubble"}, "full", False, True, 15),
]


def combined(axis, variant, policy, packed, chunked, length):
    keys = {axis: variant, "recompute": {"policy": policy}, **(CHUNKED if chunked else {})}
    return Case(keys, shape={"num_layers": 2 * variant.get("chunks", 1)}, packed=packed, length=length)


COMBINED = {f"pairwise {row[0]}, recompute {row[2]}": combined(*row) for row in PAIRWISE}
UNEQUAL = {"rows": 4, "micro": 1, "length": 64, "counted": (1, 7, 30, 62)}
CASES = {
    1: {**SWITCHES, **RECOMPUTATION},
    2: {
        **COMBINED,
        **SWITCHES,
        **RECOMPUTATION,
        **schedules(2, 5, **UNEQUAL),
        **shifts(2, 16),
        "hybrid": Case({"fsdp": {"replicas": 2}}),
        "neither": Case({"bucketing": {"enabled": False}, "overlap": {"enabled": False}}),
        "small buckets": Case({"bucketing": {"size_mb": 0.01}}),
        "pp, packed": Case(PP, packed=True),
        "pp, own model": Case({"pp": {"stages": 2, "cuts": ["blocks.3"]}}, shape={"custom": True}, **GPT),
        "tp": Case(TP, shape={"qk_norm": True, "qkv_bias": True}),
        "tp, chunked, packed": Case({**TP, **CHUNKED}, packed=True),
        "tp, odd length, recomputed": Case({**TP, "recompute": {"policy": "full"}}, length=15),
        "tp, selective": Case({**TP, "recompute": {"policy": "selective"}}),
        "tp, odd length, whole logits": Case(
            TP, plan={"*.up_proj": "column", "*.down_proj": "row"}, length=15
        ),
        "pp, a gradient that is the message": Case(PP, offsets, rows=4, micro=1),
        "rings": Case(RINGS, shape={"ffn_dim": 48}),
        "rings, one sequence, recomputed": Case({**RINGS, "recompute": {"policy": "full"}}, micro=1),
        "rings, odd length, packed": Case(RINGS, length=15, packed=True),
        "large embedding": Case(RESHARD, shape={**LARGE_EMBEDDING, "tie_embeddings": False}, rows=4, micro=1),
        "large tied embedding": Case(shape=LARGE_EMBEDDING, rows=4, micro=2),
        "tp, own model": Case(TP, **GPT),
        "tp, shift model": Case(TP, **SHIFT),
        "cp": Case(CP),
        "cp, packed, odd length": Case(CP, packed=True, length=15),
        "cp without fsdp, recomputed": Case(
            {**CP, "fsdp": {"enabled": False}, "recompute": {"policy": "full"}}
        ),
        "cp, own model": Case(CP, **GPT),
        "cp, shift model": Case(CP, **SHIFT),
    },
    3: {**SWITCHES, **shifts(3, 17), "cp": Case({"cp": {"size": 3}})},
    4: {
        **schedules(4, 5, **UNEQUAL),
        **{f"{name} with fsdp": case for name, case in schedules(2, 5, rows=8, micro=1).items()},
        "zero_bubble, reshard, chunked": Case(
            {"pp": {"stages": 2, "schedule": "zero_bubble"}, **RESHARD, **CHUNKED}
        ),
        "skips stages": Case({"pp": {"stages": 4}}, **GPT),
        "hybrid": Case({"fsdp": {"replicas": 2, "reshard_after_forward": True}}, micro=1),
        "tp x fsdp": Case({**TP, **RESHARD}),
        "rings of 4": Case({"tp": {"size": 4, "rings": True}}, shape={"num_kv_heads": 4}),
        "rings x pp": Case({**RINGS, "pp": {"stages": 2, "schedule": "zero_bubble"}}),
        "large embedding, cp x fsdp": Case(CP, shape=LARGE_EMBEDDING, rows=2, micro=1),
        "tp x cp": Case({**TP, **CP}),
        "tp x pp": Case({**TP, **PP}),
        "cp x pp": Case({**CP, **PP}, packed=True),
        "cp x fsdp": Case({**CP, **RESHARD}),
        "tp x cp, shift model": Case({**TP, **CP}, **SHIFT),
    },
}


BIT_FOR_BIT = ("no bucketing", "no overlap", "neither", "small buckets")
USUAL = {
    1: ("all projections joined", "budget", "few tokens count", "no optional pass"),
    2: (
        *COMBINED,
        *("default", "neither", "1f1b on 2", "pp, a gradient that is the message", "large tied embedding"),
        *("tp, own model", "cp, shift model", "long rotate"),
    ),
    3: ("default",),
    4: ("hybrid", "tp x cp", "zero_bubble on 2 with fsdp"),
}


@cache
def outcomes(size, is_usual):
    cases = {name: case for name, case in CASES[size].items() if (name in USUAL[size]) == is_usual}
    return on_ranks(size, run_cases, cases)


def parameter(size, name):
    marks = [] if name in USUAL[size] else [pytest.mark.slow(shares=size)]
    return pytest.param(size, name, marks=marks)


def test_the_table_has_every_pair():
    columns = [column for at, column in enumerate(zip(*PAIRWISE, strict=True)) if at != 1]
    for one, other in combinations(columns, 2):
        assert set(zip(one, other, strict=True)) == set(product(one, other))
    assert all(name in CASES[size] for size, names in USUAL.items() for name in names)


@pytest.mark.parametrize(("size", "name"), [parameter(size, name) for size in CASES for name in CASES[size]])
def test_matches_plain_pytorch(size, name):
    first, *others = (outcome[name] for outcome in outcomes(size, name in USUAL[size]))
    assert_matches(first, CASES[size][name].reference())
    assert all(other[:2] == first[:2] for other in others)


@pytest.mark.parametrize(("size", "name"), [parameter(2, name) for name in BIT_FOR_BIT])
def test_bucketing_and_overlap_change_no_bit(size, name):
    loss, _, gradients = outcomes(size, name in USUAL[size])[0][name]
    expected_loss, _, expected = outcomes(size, True)[0]["default"]
    assert loss == expected_loss
    assert all(torch.equal(gradients[key], expected[key]) for key in expected)


@pytest.mark.slow
def test_between_machines_too():
    cases = {
        name: CASES[4][name]
        for name in ("hybrid", "cp x pp", "tp x cp, shift model", "interleaved on 2 with fsdp")
    }
    for name, outcome in on_ranks(4, run_cases, cases, shared_memory=False)[0].items():
        assert_matches(outcome, cases[name].reference())


@pytest.mark.parametrize("axes", axes_for("dropout"))
def test_dropout_is_the_same_on_every_layout_and_when_recomputed(axes):
    def case(keys, micro=2):
        return Case(keys, shape={"dropout": 0.3}, micro=micro, **GPT)

    loss, _, gradients = run_cases(World.join("cpu", 60), {"": case({}, micro=12)})[""]
    assert not torch.allclose(gradients["head.weight"], Case(**GPT).reference()[1]["head.weight"], rtol=0.1)
    layouts = {
        "fsdp": case({"recompute": {"policy": "full"}}),
        "tp": case(TP),
        "cp": case(CP),
        "pp": case(PP),
    }
    for outcome in on_ranks(2, run_cases, {axis: layouts[axis] for axis in axes})[0].values():
        assert_matches(outcome, (loss, gradients))


@pytest.mark.slow
def test_three_axes_on_eight_ranks():
    cases = {
        "tp x cp x pp": Case({**TP, **CP, **PP}),
        "tp x cp x fsdp": Case({**TP, **CP}),
        "tp x pp x fsdp": Case({**TP, **PP}),
    }
    for name, outcome in on_ranks(8, run_cases, cases)[0].items():
        assert_matches(outcome, cases[name].reference())


def losses_with_stray_tokens(world, strays):
    case = CASES[2]["large embedding"]
    step = case.step(world)
    tokens, labels = case.feed(step)
    return [step(tokens.index_fill(1, torch.tensor([0]), stray), labels).loss.item() for stray in strays]


def test_a_token_outside_a_sharded_embedding_makes_the_loss_nan():
    last, *others = on_ranks(2, losses_with_stray_tokens, (100_000, 100_001, 999_999, -100))[0]
    assert math.isfinite(last) and all(map(math.isnan, others))
