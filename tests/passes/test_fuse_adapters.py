import pytest
import torch
from torch import nn

from hyperlaunch.config.schema.model import LoraConfig
from hyperlaunch.distributed.world import World
from hyperlaunch.graph.lowering.adapters import adapted_linear, adapted_product
from hyperlaunch.models.lora import add_lora
from tests.layouts import Case, assert_matches, run_cases, small_llama


def adapted(targets=(), dropout=None, **shape):
    model = small_llama(ffn_dim=48, **shape)
    add_lora(model, LoraConfig(rank=8, alpha=16, targets=targets, dropout=dropout))
    for module in model.modules():
        for name, factor in list(module.named_parameters(recurse=False)):
            if name.startswith("lora_"):
                setattr(module, name, nn.Parameter(torch.empty(factor.shape)))
    return model


def adapters_of_each_op(case, world_size=1):
    step = case.graph(world_size, "fuse_adapters")
    return [len(node.args[2]) for node in step.nodes() if node.target is adapted_linear]


@pytest.mark.parametrize(
    ("keys", "shape", "counts"),
    [
        ({}, {}, [3, 1, 2, 1]),
        ({"passes": {"disable": ["fuse_projections"]}}, {}, [1] * 7),
        ({}, {"targets": ("q_proj", "v_proj", "down_proj")}, [1]),  # The joined keys have no adapter.
        ({}, {"dropout": 0.1}, [1, 1]),  # Joined layers draw their masks only after their matmul.
        ({"tp": {"size": 2}}, {}, []),
    ],
)
def test_a_layer_is_fused_if_each_of_its_parts_has_an_adapter(keys, shape, counts):
    case = Case(keys, adapted, {"num_layers": 1, **shape})
    assert adapters_of_each_op(case, case.config.tp.size) == counts


class Block(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.layer, self.a, self.b = (nn.Linear(*sizes, bias=False) for sizes in ((16, 16), (16, 4), (4, 16)))
        self.layer.requires_grad_(way == "trained")
        self.way = way

    def forward(self, x):
        update = self.b(self.a(x))
        y = self.layer(x)
        total = torch.add(y, 2.0 * update, alpha=3) if self.way == "weighted" else y + 2.0 * update
        return total * {"read again": y, "update read again": update}.get(self.way, 1)


@pytest.mark.parametrize("way", ["plain", "trained", "weighted", "read again", "update read again"])
def test_other_sums_stay_as_they_are(way):
    def make():
        return nn.Sequential(nn.Embedding(257, 16), nn.Sequential(Block(way), Block(way)), nn.Linear(16, 257))

    assert adapters_of_each_op(Case(make=make)) == ([1, 1] if way == "plain" else [])


@pytest.mark.long
@pytest.mark.parametrize("policy", ["none", "full"])
def test_the_loss_and_the_gradients_are_those_of_the_plain_model(policy):
    case = Case({"recompute": {"policy": policy}}, adapted, {"qkv_bias": True}, rows=4, packed=True)
    assert any(node.target is adapted_product for node in case.graph().nodes())
    assert_matches(run_cases(World.join("cpu", 60), {"lora": case})["lora"], case.reference())
