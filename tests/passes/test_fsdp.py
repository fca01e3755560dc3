import pytest
import torch

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import state_name, value
from tests.layouts import Case, launches
from tests.zoo import Gpt

UNFUSED = {"passes": {"disable": ["fuse_projections"]}}


def gathers_of(step, prefix):
    inputs = [x for launch in launches(step, "all_gather") for x in launch.args[1]]
    return sum((state_name(x) or "").startswith(prefix) for x in inputs)


@pytest.mark.long
def test_resharding_doubles_a_layers_gathers():
    assert gathers_of(Case(UNFUSED).graph(2), "model.layers.0.") == 9
    resharded = Case({**UNFUSED, "fsdp": {"reshard_after_forward": True}}).graph(2)
    assert gathers_of(resharded, "model.layers.0.") == 18


@pytest.mark.long
def test_the_first_and_last_blocks_are_not_freed_only_to_be_gathered_again():
    step = Case({**UNFUSED, "fsdp": {"reshard_after_forward": True}}, shape={"num_layers": 3}).graph(2)
    assert [gathers_of(step, f"model.layers.{index}.") for index in range(3)] == [9, 18, 9]


@pytest.mark.long
@pytest.mark.parametrize("micro", [6, 2])
@pytest.mark.parametrize("keys", [{}, {"reshard_after_forward": True}, {"enabled": False}])
def test_bf16_may_carry_the_gradients_while_their_sums_stay_fp32(keys, micro):
    step = Case({"precision": "bf16", "fsdp": {"reduce_dtype": "bf16", **keys}}, micro=micro).graph(2)
    reductions = [x for x in launches(step) if x.args[0].of_state and not x.args[0].is_gather]
    assert {value(y).dtype for x in reductions for y in x.args[1]} == {torch.bfloat16}
    sums = [x.args[0] for x in step.nodes() if x.target in (ops.set_gradient, ops.accumulate)]
    assert {value(x).dtype for x in sums} == {torch.float32}


@pytest.mark.long
def test_a_large_embedding_is_read_where_its_rows_lie():
    def gathers_with(vocab_size):
        case = Case(shape={"vocab_size": vocab_size, "tie_embeddings": False}, rows=2, micro=1, length=512)
        inputs = [x for launch in launches(case.graph(2), "all_gather") for x in launch.args[1]]
        return sum(state_name(x) == "model.embed_tokens.weight" for x in inputs)

    assert (gathers_with(257), gathers_with(100_000)) == (1, 0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {("all_gather", "fsdp"), ("reduce_scatter", "fsdp")}),
        ({"enabled": False}, {("all_reduce", "replica")}),
        ({"replicas": 2}, {("all_gather", "fsdp"), ("reduce_scatter", "fsdp"), ("all_reduce", "replica")}),
    ],
)
def test_what_each_kind_of_sharding_exchanges(keys, expected):
    collectives = [x.args[0] for x in launches(Case({"fsdp": keys}, micro=1).graph(4))]
    assert {(c.kind, c.axis) for c in collectives if c.of_state} == expected


def test_bf16_gathers_in_bf16_and_reduces_in_fp32():
    step = Case({"precision": "bf16"}).graph(2)
    assert {x.args[0].dtype for x in launches(step, "all_gather")} == {torch.bfloat16}
    assert {value(y).dtype for x in launches(step, "reduce_scatter") for y in x.args[1]} == {torch.float32}


@pytest.mark.long
def test_frozen_and_unused_weights_get_no_gradient():
    step = Case(make=Gpt).graph(2)
    names = {node.args[1] for node in step.nodes() if node.target is ops.set_gradient}
    assert set(step.state) - names == {"frozen.weight", "frozen.bias", "unused", "gain"}


@pytest.mark.long
def test_fp32_matmuls_add_into_their_sums():
    assert sum(node.target is ops.accumulate_product for node in Case(UNFUSED).graph(2).nodes()) == 14
