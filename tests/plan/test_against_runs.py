"""A plan's counts, bytes and memory beside those of real ranks."""

import pytest

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.plan.measure import measure_into
from tests.observed import observe
from tests.pairwise import slow
from tests.plan.planning import SMALL, plan_of
from tests.ranks import on_ranks

pytestmark = pytest.mark.ranks

ON_TWO = [
    "fsdp.reshard_after_forward=true loss.chunk_mb=0.04",
    "pp.stages=2 pp.schedule=zero_bubble model.tie_embeddings=true",
]
MORE_ON_TWO = [
    "fsdp.enabled=false optimizer=sgd recompute.policy=full",
    "tp.size=2 train.micro_batch_size=4",
    "cp.size=2 train.micro_batch_size=4 lora.rank=4",
]
ON_FOUR = [
    "fsdp.replicas=2",
    "pp.stages=2 tp.size=2 train.micro_batch_size=2",
    "pp.stages=4 model.num_layers=4 pp.schedule=gpipe model.tie_embeddings=true",
    "cp.size=2 tp.size=2 precision=bf16 recompute.policy=selective",
]
COMPILED = [
    f"inductor.mode=regional {keys}" for keys in ("train.micro_batch_size=2", "tp.size=2", "pp.stages=2")
]


@pytest.mark.parametrize(
    ("size", "layouts"),
    [(2, ON_TWO), slow(2, MORE_ON_TWO), slow(4, ON_FOUR), slow(2, COMPILED)],
)
def test_collectives_are_exact_and_the_peak_is_within_five_percent(size, layouts):
    hardware = ["hardware=cpu", f"hardware.devices_per_node={size}"]
    commands = [[*SMALL, *hardware, *layout.split()] for layout in layouts]
    ranks = on_ranks(size, observe, commands)
    for index, command in enumerate(commands):
        plan = plan_of(*command)
        for rank in range(size):
            (traffic, peak), own = ranks[rank][index], plan.ranks[plan.target.mesh.index(rank, ["pp"])]
            assert {key: tuple(tally) for key, tally in own.clock.traffic.items()} == traffic, layouts[index]
            assert own.peak_bytes == pytest.approx(peak, rel=0.05), layouts[index]


@pytest.mark.slow
def test_a_measured_machine_can_be_planned_for(tmp_path):
    measure_into(tmp_path / "my box.yaml")
    measured = plan_of(*SMALL, "hardware=my box.yaml").job.recipe.hardware
    assert measured.name == "my box"
    for name in ("fp32_tflops", "attention_share", "op_us", "memory_gb_per_s"):
        assert getattr(measured, name) != getattr(Hardware(), name)
    assert list(tmp_path.iterdir()) == [tmp_path / "my box.yaml"]
