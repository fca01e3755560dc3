import pytest

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.ir import ops, program
from hyperlaunch.graph.ir.op_table import is_matmul
from hyperlaunch.graph.ir.regions import regions_of
from hyperlaunch.graph.ir.step import label
from hyperlaunch.passes.rank.audit import Audit
from tests.graph.gpu_on_cpu import with_a_gpus_graph
from tests.layouts import Case, assert_matches
from tests.pairwise import slow
from tests.ranks import on_ranks


def staged(until=None, shape=None, **pp):
    return Case({"pp": {"stages": 2, **pp}}, shape={"num_layers": 6, **(shape or {})}).graph(2, until)


@pytest.mark.long
def test_stages_are_balanced_with_the_loss_counted():
    assert staged("place_stages", {"vocab_size": 8}).cuts == (3,)
    assert staged("place_stages", {"vocab_size": 50000}).cuts == (5,)


def test_a_stage_holds_its_own_weights_and_both_hold_a_tied_one():
    state = staged("place_stages", cuts=["model.layers.1"]).state
    assert [state[f"model.layers.{i}.mlp.up_proj.weight"].stages for i in (0, 1, 5)] == [(0,), (1,), (1,)]
    assert state["model.embed_tokens.weight"].stages == (0, 1)


@pytest.mark.parametrize(
    ("pp", "message"),
    [
        ({"cuts": ["model.layer.1"]}, "Did you mean model.layers.1"),
        ({"cuts": ["model.layers.0"]}, "without a block"),
        ({"schedule": "interleaved", "chunks": 4}, "needs 8 layers, and the model has 6"),
    ],
)
def test_cuts_that_cannot_work_are_refused(pp, message):
    with pytest.raises(InputError, match=message):
        staged(**pp)


@pytest.mark.long
def test_zero_bubble_sends_before_it_makes_weight_gradients():
    last = staged(schedule="zero_bubble", cuts=["model.layers.3"]).graphs[1]
    assert (
        sum(is_matmul(node) and label(node).phase == "weights" for node in last.nodes) == 3 * 5 + 1
    )  # q, k and v are one
    assert [label(node).phase for node in last.nodes if node.target is ops.send] == ["backward"]


def test_the_audit_names_a_send_that_nothing_receives():
    step = Case({"pp": {"stages": 2}}).graph(2)
    step.graphs[1].erase_node(step.graphs[1].find_nodes(op="call_function", target=ops.send)[0])
    with pytest.raises(
        HyperlaunchError, match=r"Deadlock.*rank 0's message backward.*backward of micro-batch 0"
    ):
        Audit().run(step)


def test_the_audit_names_micro_batches_that_are_swapped(monkeypatch):
    step = Case({"pp": {"stages": 2, "schedule": "gpipe"}}).graph(2)
    first, second = program.actions_of(step.target)
    monkeypatch.setattr(
        program, "actions_of", lambda *_: [first, [second[0], second[2], second[1], *second[3:]]]
    )
    with pytest.raises(
        HyperlaunchError, match=r"Mismatch: rank 1's .* micro-batch 2.* rank 0's .* micro-batch 1"
    ):
        Audit().run(step)


def digests(world_size, **case):
    step = Case(**case).graph(world_size)
    return {region.digest for region in regions_of(step.graphs)}


@pytest.mark.long
def test_more_micro_batches_compile_nothing_more():
    keys = {"pp": {"stages": 2}, "inductor": {"mode": "regional"}}
    assert digests(2, keys=keys, rows=8) == digests(2, keys=keys, rows=64)


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        {"fsdp": {"reshard_after_forward": True}},
        slow({}),
        slow({"tp": {"size": 2}}),
    ],
)
def test_more_layers_compile_no_more_regions(keys):
    keys = {**keys, "inductor": {"mode": "regional"}}
    few, many = (digests(2, keys=keys, shape={"num_layers": n, "dim": 128, "ffn_dim": 384}) for n in (4, 10))
    assert 0 < len(many) <= len(few)


@pytest.mark.long
def test_full_mode_does_not_cut_between_blocks():
    assert len(digests(1, keys={"inductor": {"mode": "full"}}, rows=2)) <= 2


@pytest.mark.ranks
def test_the_order_of_launches_for_gpus_gives_the_same_result():
    schedules = [{"schedule": "zero_bubble"}, {"schedule": "interleaved", "chunks": 2}]
    cases = [Case({"pp": {"stages": 2, **pp}}, shape={"num_layers": 4}) for pp in schedules]
    for case, outcome in zip(cases, on_ranks(2, with_a_gpus_graph, cases)[0], strict=True):
        assert_matches(outcome, case.reference())
