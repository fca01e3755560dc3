import pytest
import torch
from torch import nn

from hyperlaunch import GraphPass
from hyperlaunch.graph.ir import ops
from tests.layouts import Case

EVEN = {"ffn_dim": 48}


def short(step):
    return [[name.split(".", 3)[-1] for name in names] for names in step.joined if ".0." in names[0]]


def num_linears(step):
    return sum(node.target is torch.ops.aten.linear.default for node in step.nodes())


def test_layers_that_share_an_input_are_one_matmul():
    before, after = (Case(shape=EVEN).graph(2, until) for until in ("chunk_loss", "fuse_projections"))
    assert num_linears(before) - num_linears(after) == 2 * 3
    assert short(after) == [
        ["self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"],
        ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    ]


@pytest.mark.long
def test_each_weight_keeps_its_name_its_shard_and_its_gradient():
    shape = {**EVEN, "qkv_bias": True}
    fused, plain = (
        Case(keys, shape=shape).graph(2) for keys in ({}, {"passes": {"disable": ["fuse_projections"]}})
    )
    assert len(fused.joined) == 2 * 3 and not plain.joined
    assert fused.state == plain.state
    sinks = [node.args[1] for node in fused.nodes() if node.target is ops.set_gradient]
    assert sorted(sinks) == sorted(name for name, spec in plain.state.items() if spec.trainable)


def test_weights_whose_shards_would_be_uneven_stay_apart():
    assert short(Case(shape=EVEN).graph(3, "fuse_projections")) == [
        ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
    ]


class Block(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.a, self.b, self.way = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False), way
        self.b.weight.requires_grad_(way != "frozen")

    def forward(self, x):
        with torch.set_grad_enabled(self.way != "no gradient"):
            gate = self.b(x)
        y = self.a(x) * (gate > 0 if self.way == "compared" else gate)
        return self.a(y) if self.way == "used again" else y


def blocks(way):
    return nn.Sequential(nn.Embedding(257, 16), nn.Sequential(Block(way), Block(way)), nn.Linear(16, 257))


@pytest.mark.parametrize(
    ("way", "count"), [("plain", 2), ("frozen", 0), ("used again", 0), ("no gradient", 0), ("compared", 0)]
)
def test_any_model_gets_it_where_the_weights_are_alike(way, count):
    assert len(Case(make=blocks, shape={"way": way}).graph(1, "fuse_projections").joined) == count


class Nothing(GraphPass):
    name = "nothing"

    def run(self, step):
        return ""


@pytest.mark.parametrize(("after", "count"), [("pack_documents", 4), ("fsdp", 0)])
def test_a_later_pass_of_the_users_sees_each_layer_by_itself(after, count):
    extra = [{"_target_": f"{__name__}.Nothing", "after": after}]
    step = Case({"passes": {"extra": extra}}, shape=EVEN).graph(2, "recompute")
    assert len(step.joined) == count
    scatters = [node for node in step.nodes() if node.target is ops.reduce_scatter]
    assert sum(len(node.args) > 3 for node in scatters) == count
