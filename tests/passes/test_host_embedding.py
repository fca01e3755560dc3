"""A quantized model's frozen embedding is read on the host."""

import pytest

from hyperlaunch.graph.ir.step import value
from hyperlaunch.passes.joint.host_embedding import look_up_on_host
from tests.plan.planning import SMALL, plan_of
from tests.savings.small import graph_of

QLORA = "model.quantize=nf4 lora.rank=2 hardware=rtx4090"
TABLE = "model.embed_tokens.weight"

pytestmark = pytest.mark.long


@pytest.mark.parametrize("keys", ["", "offload.weights=true"])
def test_only_rows_travel(keys):
    step = graph_of(f"{QLORA} {keys}")
    (lookup,) = [node for node in step.nodes() if node.target is look_up_on_host]
    assert [x.meta["input"].name for x in lookup.all_input_nodes] == [TABLE, "host_tokens"]
    assert all(value(x).is_cpu and len(x.users) == 1 for x in lookup.all_input_nodes)
    assert [name for name, spec in step.state.items() if spec.on_host] == [TABLE]


@pytest.mark.parametrize(
    "keys",
    [
        "model.tie_embeddings=true",
        "lora.also_train=[embed_tokens]",
        "hardware.devices_per_node=2",
        "hardware.devices_per_node=2 tp.size=2",
        "inductor.cuda_graphs=true inductor.mode=regional",
    ],
)
def test_a_table_that_the_device_needs_stays_there(keys):
    assert not any(spec.on_host for spec in graph_of(f"{QLORA} {keys}").state.values())


def test_the_plan_counts_it_on_the_host():
    keys = [*SMALL, *QLORA.split()]
    moved, left = plan_of(*keys), plan_of(*keys, "passes.disable=[host_embedding]")
    model = moved.job.recipe.model
    size = 2 * model.vocab_size * model.dim
    assert (moved.host_bytes, left.host_bytes) == (size, 0)
    assert left.fullest.at_peak["weights"] - moved.fullest.at_peak["weights"] == size
