"""What the passes make of a mixture, for CPUs and for GPUs."""

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.checks import check_layout
from hyperlaunch.config.schema.hardware import known_hardware
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.timeline import wait_of
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.op_table import is_matmul
from hyperlaunch.graph.ir.regions import regions_of
from hyperlaunch.graph.ir.step import label, value
from tests.experts.mixtures import DEEPSEEK, SIGMOID, Own, built_in, ep, own
from tests.layouts import Case, launches

H100 = known_hardware("H100 80GB HBM3")
FOR_A_GPU = {"precision": "bf16", "inductor": {"mode": "regional"}}


def calls(step, name):
    return [node for node in step.nodes() if node.op == "call_function" and op_name(node) == name]


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "hardware", "kernel", "waits"),
    [
        (ep(), H100, "grouped", False),
        (ep(), known_hardware("GeForce RTX 4090"), "grouped", False),
        (ep(precision="fp32"), known_hardware("T4"), "looped", True),
        (ep("all_to_all"), H100, "grouped", True),
    ],
)
def test_only_the_loop_and_all_to_all_make_the_host_wait_and_only_in_forward(keys, hardware, kernel, waits):
    step = built_in(FOR_A_GPU | keys | {"recompute": {"policy": "full"}}).graph(2, hardware=hardware)
    assert [layers.kernel for layers in step.expert_layers] == [kernel]
    assert [label(node).phase for node in calls(step, "read_on_host")] == ["forward"] * 2 * waits


def test_a_cuda_graph_refuses_the_loop():
    keys = ep("all_to_all", precision="bf16", inductor={"cuda_graphs": True})
    with pytest.raises(InputError, match="cannot replay experts whose loads the host reads"):
        built_in(keys).graph(2, hardware=H100)


@pytest.mark.long
def test_recomputation_keeps_the_choices_and_repeats_no_output():
    step = built_in(ep(recompute={"policy": "full"}), DEEPSEEK).graph(2)
    counts = [len(calls(step, name)) for name in ("topk", "experts_features", "experts_output")]
    assert counts == [3, 2, 1]


def test_the_other_ranks_tokens_are_not_kept():
    step = built_in(ep()).graph(2, until="recompute")
    for node in calls(step, "experts_backward"):
        assert (node.args[0].target, label(node.args[0]).phase) == (ops.all_gather, "backward")


def test_the_shared_expert_runs_while_the_tokens_travel():
    step = built_in(ep(), SIGMOID | {"num_layers": 1}).graph(2)
    nodes, hidden = list(step.nodes()), {"forward": [], "backward": []}
    for launch in launches(step, axis="ep"):
        between = nodes[nodes.index(launch) : nodes.index(wait_of(launch))]
        if launch.args[0].kind != "all_reduce" and any(
            is_matmul(node) and "shared" in label(node).module for node in between
        ):
            hidden[label(launch).phase].append(launch.args[0].kind)
    assert [set(kinds) for kinds in hidden.values()] == [{"all_gather", "reduce_scatter"}] * 2


@pytest.mark.slow
def test_deeper_mixtures_have_no_more_regions():
    keys = ep(moe={"aux_loss_weight": 0.1}) | FOR_A_GPU | {"bucketing": {"size_mb": 0.1}}
    steps = [built_in(keys, SIGMOID | {"num_layers": count}).graph(2, hardware=H100) for count in (4, 6)]
    assert len({len(regions_of(step.graphs)) for step in steps}) == 1


def test_auto_sends_all_to_all_only_where_a_token_needs_few_of_the_ranks():
    shape = {"num_experts": 64, "dim": 4096, "expert_dim": 1024, "num_layers": 1}
    for size, mode in ((2, "all_gather"), (32, "all_to_all")):
        case = built_in(ep("auto", size) | FOR_A_GPU, shape, rows=size, micro=1, length=4096)
        assert [each.mode for each in case.graph(size, "lower_experts", H100).expert_layers] == [mode]


def test_no_rank_holds_padding_where_it_has_fewer_experts_than_peers():
    case = own(ep())
    case.rows = 16
    step = case.graph(8)
    assert step.state["layers.0.gate_up"].local_shape(step.target.mesh) == (1, 8, 16)
    assert [tuple(value(node.args[5][0]).shape) for node in calls(step, "experts_output")] == [
        (2, 16, 16)
    ] * 2


def test_model_flops_count_the_experts_that_a_token_uses():
    few, many = (own(num_experts=count).graph(until="check_regions").flops for count in (4, 32))
    assert many - few == 3 * 2 * (12 * 16) * 2 * 28 * 16  # the routers of two layers, and nothing else


@pytest.mark.parametrize(
    ("overrides", "world_size", "message"),
    [
        ("model=tiny_moe ep.size=3", 6, "ep.size=3 does not divide the 8 experts. Use one of 1, 2."),
        ("model=tiny_moe ep.size=8", 4, "ep.size=8 does not divide the 4 data ranks. Use one of 1, 2, 4."),
        ("model=tiny_moe ep.size=4 tp.size=2", 4, "does not divide the 2 data ranks. Use one of 1, 2."),
        ("ep.size=2", 2, "ep.size has no effect with a model that has no routed experts. Use ep.size=1"),
        ("moe.bias_rate=0.1", 2, "moe.bias_rate has no effect with a model that has no routed experts"),
        ("model.num_experts=4 moe.bias_rate=0.1", 2, "Use model.router=sigmoid"),
        ("model.expert_dim=8", 1, "model.expert_dim has no effect with model.num_experts=0"),
        ("model.num_experts=2 model.experts_per_token=3", 1, "Use 2 or less"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_from_the_config(overrides, world_size, message):
    with pytest.raises(InputError, match=message):
        check_layout(compose(overrides.split()), world_size)


class Scaled(Own):
    def forward(self, tokens):
        return super().forward(tokens) * self.layers[0].down.mean()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (own(ep(), num_experts=3), "does not divide the 3 experts. Use one of 1."),
        (Case(ep()), "has no routed experts"),
        (Case(ep(), Scaled), "nothing else may read them"),
    ],
)
def test_a_model_that_ep_cannot_split_is_refused(case, message):
    with pytest.raises(InputError, match=message):
        case.graph(2)
