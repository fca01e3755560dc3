from dataclasses import replace

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.plan.allocator import reserved_bytes
from hyperlaunch.plan.estimate import keeps_copy
from hyperlaunch.plan.kernels import Kernels
from tests.layouts import Case
from tests.pairwise import slow
from tests.plan.planning import SMALL, WIDE, plan_of

BLOCK = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336 + 2 * 4096
EMBEDDING = 128256 * 4096
PARAMETERS = 2 * BLOCK + 2 * EMBEDDING + 4096


@pytest.mark.long
def test_a_gpu_plan_gathers_in_bf16_and_keeps_its_state_in_fp32():
    plan = plan_of(*WIDE, "fsdp.reshard_after_forward=false")
    (rank,) = plan.ranks
    assert plan.num_parameters == PARAMETERS
    tokens, rows = 8 * 8192 * 8, 8 * 8192 * 4096 * 2  # which travel in place of the embedding
    assert rank.clock.traffic["all_gather", "fsdp"][1] == 2 * (PARAMETERS - EMBEDDING) + tokens + rows
    assert rank.clock.traffic["reduce_scatter", "fsdp"][1] == 4 * (PARAMETERS - EMBEDDING) + rows
    weights, optimizer, gradients, gathered, activations, _ = rank.memory[-1]
    assert (weights - 4 * 64, optimizer, gradients) == (PARAMETERS // 2, PARAMETERS, PARAMETERS // 2)
    assert gathered == 0 and activations < 2**20
    assert plan.mfu < plan.machine.hardware.matmul_share


@pytest.mark.long
def test_overlap_hides_communication_on_gpus_at_the_cost_of_memory():
    keys = (*WIDE, "recompute.policy=selective", "fsdp.reshard_after_forward=true")
    early, plain = (plan_of(*keys, f"overlap.enabled={on}").ranks[0] for on in ("true", "false"))
    wire_s = sum(span.end - span.start for span in plain.clock.transfers)
    assert plain.clock.exposed_s == pytest.approx(wire_s)
    assert early.clock.exposed_s < 0.8 * wire_s
    assert early.memory[:, 3].max() > plain.memory[:, 3].max()


@pytest.mark.long
def test_packed_attention_holds_no_mask():
    long = [*SMALL, "train.seq_len=8192", "precision=bf16", "model.num_layers=1", "launch.nproc_per_node=2"]
    on_gpu, on_cpu = (
        plan_of(*long, f"hardware={name}", packed=True).fullest.peak_bytes for name in ("h100", "cpu")
    )
    assert max(on_gpu, on_cpu) < 8192**2


@pytest.mark.parametrize(
    "keys", ["checkpoint.async=false", "checkpoint.every=0", "train.steps=2", "hardware=h100"]
)
def test_only_a_background_save_on_cpus_keeps_a_copy(keys):
    saving = ["hardware=cpu", "checkpoint.every=2"]
    run = compose([*(key for key in saving if key.split("=")[0] not in keys), keys])
    assert not keeps_copy(Job(run), run.hardware)


@pytest.mark.long
def test_the_bubble_is_that_of_the_schedule():
    """With free links and nothing outside the blocks to speak of, two stages idle for 1 turn in 1 + 4."""
    even = [
        *WIDE,
        "model.vocab_size=8",
        "pp.stages=2",
        "launch.nproc_per_node=2",
        "train.global_batch_size=4",
    ]
    even += [
        "hardware.link_gb_per_s=1e9",
        "hardware.memory_gb_per_s=1e9",
        "hardware.latency_us=0",
        "hardware.op_us=0",
    ]
    gpipe, usual, zero = (plan_of(*even, f"pp.schedule={name}") for name in ("gpipe", "1f1b", "zero_bubble"))
    assert [rank.bubble for rank in (*gpipe.ranks, *usual.ranks)] == pytest.approx([0.2] * 4, abs=0.005)
    assert max(rank.bubble for rank in zero.ranks) < 0.15
    assert usual.fullest.at_peak["activations"] < 0.7 * gpipe.fullest.at_peak["activations"]


@pytest.mark.slow
def test_the_network_slows_what_crosses_nodes():
    one, two = (
        plan_of(*WIDE, f"launch.nnodes={nodes}", f"launch.nproc_per_node={8 // nodes}") for nodes in (1, 8)
    )
    assert (
        one.ranks[0].clock.traffic["all_gather", "fsdp"][1]
        == two.ranks[0].clock.traffic["all_gather", "fsdp"][1]
    )
    assert two.ranks[0].clock.exposed_s > 5 * one.ranks[0].clock.exposed_s


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "count"),
    [("+recipe=llama8b", 8_030_261_248), ("+recipe=llama70b launch.nnodes=64", 70_553_706_496)],
)
def test_the_shipped_shapes_fit_their_hardware(overrides, count):
    plan = plan_of(*overrides.split(), "hardware=h100")
    assert (plan.num_parameters, plan.fits) == (count, True)


@pytest.mark.long
def test_a_gpu_needs_the_allocators_gaps_its_context_and_its_communicators():
    plan = plan_of(*WIDE, "hardware.context_gib=1", "hardware.communicator_gib=2")
    (rank,) = plan.ranks
    assert rank.runtime_bytes == 7 * 2**30  # gathers, reductions, and the step's totals
    assert rank.peak_bytes < rank.reserved_bytes == rank.needed_bytes - rank.runtime_bytes
    assert plan.to_json()["ranks"][0]["reserved_bytes"] == rank.reserved_bytes
    for memory_bytes, fits in ((1.05 * rank.needed_bytes, True), (rank.needed_bytes - 1, False)):
        assert replace(plan, machine=replace(plan.machine, memory_bytes=memory_bytes)).fits == fits


def test_the_allocator_fills_the_smallest_gap_and_joins_neighbouring_ones():
    def reserved(*requests):
        nothing = reserved_bytes(0, [])
        found = reserved_bytes(0, [(name, size << 30) for name, size in requests])
        return round((found - nothing) / (reserved_bytes(2**30, []) - nothing))

    start = [("a", 4), ("b", 1), ("c", 2), ("d", 1), ("a", 0), ("c", 0)]
    assert reserved(*start, ("e", 2), ("f", 4)) == 8
    assert reserved(*start, ("e", 5)) == 13
    assert reserved(*start, ("b", 0), ("e", 7)) == 8


def test_a_small_step_still_reserves_the_libraries_workspaces():
    """On the stand-in, steps of under 100 MiB reserve up to 136 MiB beside their tensors."""
    assert reserved_bytes(20 << 20, [("a", 8 << 20)]) >= (28 + 136) << 20


@pytest.mark.long
def test_under_context_parallelism_attention_has_gradients_for_all_keys_and_every_head():
    keys = {"cp": {"size": 2, "mode": "all_gather"}, "inductor": {"mode": "none", "cuda_graphs": True}}
    step = Case({"precision": "bf16", **keys}, micro=1).graph(2, hardware=Hardware(device="cuda"))
    backward = next(node for node in step.nodes() if op_name(node) == "_flash_attention_backward")
    num_heads, width, num_keys, num_queries = 4, 8, 16, 4
    of_keys, of_queries = 2 * 2 * num_keys, 4 * (num_queries + 3 * 128)
    assert Kernels(step.target).work(backward).passing_bytes == (of_keys + of_queries) * num_heads * width


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        "fsdp.reshard_after_forward=true",
        slow("pp.stages=2 pp.schedule=zero_bubble"),
        slow("pp.stages=2 pp.schedule=interleaved pp.chunks=2 model.num_layers=4"),
    ],
)
def test_a_step_of_many_micro_batches_is_planned_from_a_few(keys, monkeypatch):
    keys = (*SMALL, "hardware=h100", "launch.nproc_per_node=4", "train.global_batch_size=124", *keys.split())
    short = plan_of(*keys)
    monkeypatch.setattr("hyperlaunch.plan.estimate.shortened", lambda target: target.num_micro_batches)
    whole = plan_of(*keys)
    assert short.step_s == pytest.approx(whole.step_s, rel=1e-3)
    for own, expected in zip(short.ranks, whole.ranks, strict=True):
        assert len(own.memory) < len(expected.memory) / 2
        assert (own.clock.traffic, own.peak_bytes) == (expected.clock.traffic, expected.peak_bytes)
