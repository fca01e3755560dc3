"""What `plan` says of the choices by memory, and of rings."""

from functools import cache

import pytest

from hyperlaunch.plan.captures import Captures
from hyperlaunch.plan.changes import leanest, with_changes
from hyperlaunch.plan.estimate import FILLED_SHARE, make_plan
from hyperlaunch.tasks.build import model_of
from tests.plan.planning import WIDE, plan_of

pytestmark = pytest.mark.long


@cache
def with_policy(policy, *keys):
    return plan_of(*WIDE, "train.seq_len=32768", f"recompute.policy={policy}", *keys)


def test_with_room_for_everything_auto_repeats_nothing_and_keeps_the_weights():
    plan = with_policy("auto")
    assert plan.step_s <= with_policy("none").step_s < with_policy("full").step_s
    (kept,) = plan.to_json()["recompute"]
    assert kept == "model.layers.0 to 1: 0 of 5 matmuls and attentions repeated, weights stay gathered"


def test_with_less_room_auto_lies_between_the_policies_and_fits():
    most, least = (with_policy(policy).fullest.needed_bytes for policy in ("auto", "full"))
    plan = with_policy("auto", f"hardware.memory_gib={(most + least) / 2 / FILLED_SHARE / 2**30}")
    assert plan.fits and plan.fullest.needed_bytes < most
    assert with_policy("auto").step_s < plan.step_s < with_policy("full").step_s


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["train.global_batch_size=32", "tp.size=2 pp.stages=2", "lora.rank=8"])
def test_the_leanest_keys_need_what_auto_needs_without_room(keys):
    """The advice plans those in place of `auto`."""
    plan = plan_of(*WIDE, "hardware.memory_gib=1", *keys.split())
    lean = make_plan(leanest(plan.job), model_of(plan.job, weights=False), plan.target.batch, plan.machine)
    assert plan.target.config.chosen_by_memory and not lean.target.config.chosen_by_memory
    assert [rank.needed_bytes for rank in lean.ranks] == [rank.needed_bytes for rank in plan.ranks]


@pytest.mark.slow
def test_layouts_that_share_a_capture_get_the_plans_that_they_get_alone():
    first = with_policy("full")
    captures = Captures(model_of(first.job, weights=False))
    for changes in ({"tp.size": 2}, {"train.micro_batch_size": 2, "cp.size": 2}, {"pp.stages": 2}, {}):
        job = with_changes(first.job, changes)
        shared, alone = (
            make_plan(job, model, job.recipe.batch_shape(False), first.machine).to_json() | {"passes": None}
            for model in (captures, captures.model)
        )
        assert shared == alone


@pytest.mark.slow
def test_rings_hide_the_collectives_along_tp():
    keys = (*WIDE, "tp.size=8", "recompute.policy=none", "fsdp.reshard_after_forward=true")
    rings, plain = plan_of(*keys), plan_of(*keys, "tp.rings=false")
    assert ("permute", "tp") in rings.ranks[0].clock.traffic.keys() - plain.ranks[0].clock.traffic.keys()
    assert rings.ranks[0].clock.exposed_s < 0.6 * plain.ranks[0].clock.exposed_s
    assert rings.step_s < plain.step_s


@pytest.mark.slow
def test_each_block_is_named_once_where_its_weights_are_converted_ahead():
    (kept,) = plan_of(*WIDE, "precision=fp8", "train.global_batch_size=16").to_json()["recompute"]
    assert kept.count("model.layers.0") == 1


def gathered_bytes(plan):
    return plan.ranks[0].clock.traffic["all_gather", "fsdp"][1]


@pytest.mark.slow
def test_true_frees_the_weights_of_the_8b_and_false_keeps_them():
    freed, kept = (
        plan_of("+recipe=llama8b", "hardware=h100", f"fsdp.reshard_after_forward={value}")
        for value in ("true", "false")
    )
    assert kept.fullest.peak_bytes - freed.fullest.peak_bytes > 5 * 2**30
    assert gathered_bytes(freed) > 1.5 * gathered_bytes(kept)


@pytest.mark.slow
def test_auto_frees_only_the_weights_that_find_no_room_and_keeps_the_policy():
    def planned(value, *keys):
        small = ("model.num_layers=6", "train.seq_len=2048", "model.vocab_size=1024")
        return with_policy("full", *small, f"fsdp.reshard_after_forward={value}", *keys)

    freed, kept, roomy = planned("true"), planned("false"), planned("auto")
    assert gathered_bytes(roomy) == gathered_bytes(kept)
    assert roomy.ranks[0].clock.compute_s == pytest.approx(kept.ranks[0].clock.compute_s, rel=0.01)
    middle = 0.3 * freed.fullest.needed_bytes + 0.7 * kept.fullest.needed_bytes
    tight = planned("auto", f"hardware.memory_gib={middle / FILLED_SHARE / 2**30}")
    assert gathered_bytes(kept) < gathered_bytes(tight) < gathered_bytes(freed)
