import pytest
import torch

from hyperlaunch.config.collectives import AllGather, AllToAll, Permute, RaggedAllToAll
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.graph.analysis.cost import exchange_seconds
from hyperlaunch.graph.lowering.experts.layer import Layer
from hyperlaunch.nn.experts.routed import Experts
from hyperlaunch.plan.estimate import target_of
from hyperlaunch.plan.machine import machine_for

EP = ("ep",)


def deepseek(*keys):
    job = Job(compose(["+recipe=deepseek_v3", "hardware=h100", *keys]))
    return target_of(job, job.recipe.batch_shape(False), machine_for(job))


@pytest.mark.parametrize(
    ("collective", "through_a_card"),
    [
        (AllGather(EP), 31 / 32 / 8),
        (AllToAll(EP), 24 / 32),
        (RaggedAllToAll(EP, 1, 1, 1, False), 24 / 32),
        (Permute(EP), 1),
    ],
)
def test_only_a_ring_spreads_over_the_network_cards_of_a_node(collective, through_a_card):
    target = deepseek("hardware.network_gb_per_s=10", "hardware.link_share=1", "hardware.latency_us=0")
    assert exchange_seconds(collective, 1e10, target) == pytest.approx(through_a_card)


@pytest.mark.parametrize(("network", "mode"), [(50, "all_gather"), (400, "all_to_all")])
def test_deepseeks_experts_take_the_mode_that_suits_the_network(network, mode):
    gate_up, down = (torch.empty(8, *shape, device="meta") for shape in ((4096, 7168), (7168, 2048)))
    layer = Layer(4096, 8, Experts([gate_up], [down]), deepseek(f"hardware.network_gb_per_s={network}"))
    assert layer.mode() == mode
