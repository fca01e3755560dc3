import pytest
import torch

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import state_name, value
from tests.layouts import Case, launches
from tests.zoo import Gpt


def gathers_of(step, prefix):
    inputs = [x for launch in launches(step, "all_gather") for x in launch.args[1]]
    return sum(state_name(x).startswith(prefix) for x in inputs)


def test_resharding_doubles_a_layers_gathers():
    assert gathers_of(Case().graph(2), "model.layers.0.") == 9
    assert gathers_of(Case({"fsdp": {"reshard_after_forward": True}}).graph(2), "model.layers.0.") == 18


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


def test_frozen_and_unused_weights_get_no_gradient():
    step = Case(make=Gpt).graph(2)
    names = {node.args[1] for node in step.nodes() if node.target is ops.set_gradient}
    assert set(step.state) - names == {"frozen.weight", "frozen.bias", "unused", "gain"}


def test_fp32_matmuls_add_into_their_sums():
    assert sum(node.target is ops.accumulate_product for node in Case().graph(2).nodes()) == 14
