"""Real ranks: compiled regions, memory, the GPU's transport, and evaluation."""

import pytest
import torch
from torch.profiler import profile

from hyperlaunch import GraphPass, parallelize
from hyperlaunch.distributed.transport.nccl import NcclTransport
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.regions import regions_of
from tests.layouts import Case, assert_matches, run_cases, small_llama
from tests.pairwise import AXES, axes_for, in_two_groups, slow_except
from tests.ranks import on_ranks
from tests.zoo import Gpt, Mixing

pytestmark = pytest.mark.long

RESHARD = {"fsdp": {"reshard_after_forward": True}}
REGIONAL = {"inductor": {"mode": "regional"}}


def compile_twice(world, case):
    counts = [case.step(world).runner.num_compiled for _ in range(2)]
    return counts, run_cases(world, {"": case})[""]


@pytest.mark.ranks
@pytest.mark.parametrize("num_layers", slow_except([1, 2], 1))
def test_compiled_regions_match_and_are_compiled_once_for_all_ranks(num_layers, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(tmp_path))
    case = Case({**RESHARD, **REGIONAL, "loss": {"chunk_mb": 0.02}}, shape={"num_layers": num_layers})
    (counts, outcome), (others, _) = on_ranks(2, compile_twice, case)
    assert_matches(outcome, case.reference())
    assert (counts[0] + others[0], counts[1] + others[1]) == (len(regions_of(case.graph(2).graphs)), 0)


COMPILED = {
    "full": (1, Case({"inductor": {"mode": "full"}}, shape={"num_layers": 1})),
    "three ranks": (3, Case(REGIONAL)),
    "tp": (2, Case({"tp": {"size": 2}, **REGIONAL})),
    "cp, packed": (2, Case({"cp": {"size": 2}, **REGIONAL}, packed=True)),
    "shift": (2, Case({"cp": {"size": 2}, **REGIONAL}, Mixing, {"way": "conv"})),
    "zero_bubble": (2, Case({"pp": {"stages": 2, "schedule": "zero_bubble"}, **REGIONAL})),
    "own model": (2, Case({"recompute": {"policy": "full"}, **REGIONAL}, Gpt, {"custom": True})),
}


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_layouts_match(name):
    size, case = COMPILED[name]
    assert_matches(on_ranks(size, run_cases, {"": case})[0][""], case.reference())


def peak_bytes(world, cases):
    """The most tensor memory that a step adds, from the allocator's own events."""
    peaks = {}
    for name, case in cases.items():
        step = case.step(world)
        batch = case.feed(step)
        with profile(profile_memory=True) as trace:
            step(*batch)
        events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
        peaks[name] = int(
            torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
            .cumsum(0)
            .max()
        )
    return peaks


@pytest.mark.slow
@pytest.mark.ranks
def test_measured_memory():
    wide, long = {"dim": 128, "ffn_dim": 512, "num_layers": 8}, {"length": 256, "micro": 1}
    cases = {
        "kept": Case(shape=wide, rows=4),
        "resharded": Case(RESHARD, shape=wide, rows=4),
        "4 micro-batches": Case({"pp": {"stages": 2}}, rows=4, **long),
        "32 micro-batches": Case({"pp": {"stages": 2}}, rows=32, **long),
        "gpipe": Case({"pp": {"stages": 2, "schedule": "gpipe"}}, rows=16, **long),
    }
    for peaks in on_ranks(2, peak_bytes, cases):
        assert peaks["resharded"] < 0.9 * peaks["kept"]
        batch_bytes = 2 * 28 * 256 * 8  # the tokens and labels of 28 more sequences
        assert peaks["32 micro-batches"] - batch_bytes < 1.02 * peaks["4 micro-batches"]
        assert peaks["gpipe"] > 2 * peaks["4 micro-batches"]


def with_the_gpu_transport(world, cases):
    world._transport = NcclTransport(world.rank, world.device, "gloo", 60)
    return run_cases(world, cases)


EXCHANGING = {
    "fsdp": Case(RESHARD),
    "replicas": Case({"fsdp": {"enabled": False}}),
    "tp": Case({"tp": {"size": 2}}),
    "shift": Case({"cp": {"size": 2}}, Mixing, {"way": "rotate"}),
    "pp": Case({"pp": {"stages": 2, "schedule": "interleaved", "chunks": 2}}, shape={"num_layers": 4}),
}


@pytest.mark.ranks
@pytest.mark.parametrize("names", in_two_groups(EXCHANGING, "pp"))
def test_the_gpu_transport_on_gloo(names):
    cases = {name: EXCHANGING[name] for name in names}
    for name, outcome in on_ranks(2, with_the_gpu_transport, cases)[0].items():
        assert_matches(outcome, cases[name].reference())


def evaluated(world, cases):
    steps = {name: case.step(world) for name, case in cases.items()}
    return {name: [x.item() for x in step.evaluate(*cases[name].feed(step))] for name, step in steps.items()}


@pytest.mark.ranks
@pytest.mark.parametrize("axes", axes_for("evaluation"))
def test_evaluation_counts_each_token_once_with_dropout_off(axes):
    cases = {axis: Case(AXES[axis], Gpt, {"dropout": 0.5}, dict(Gpt.PLAN)) for axis in axes}
    plain = Case(make=Gpt)
    for total, count in on_ranks(2, evaluated, cases)[0].values():
        assert count == (plain.data()[1] >= 0).sum()
        assert total / count == pytest.approx(plain.reference()[0], rel=1e-5)


class DiffersByRank(GraphPass):
    name = "differs"

    def run(self, step):
        if step.rank == 1:
            first, second = [node for node in step.nodes() if node.target is ops.all_gather][1:3]
            first.prepend(second)


def refusal(world):
    keys = {
        "bucketing": {"enabled": False},
        "passes": {"extra": [{"_target_": f"{__name__}.DiffersByRank", "after": "fsdp"}]},
    }
    with pytest.raises(HyperlaunchError) as caught:
        Case(keys).step(world)
    return str(caught.value)


@pytest.mark.ranks
def test_ranks_that_would_disagree_are_stopped_before_they_run():
    for message in on_ranks(2, refusal):
        assert "Mismatch: rank 1's all_gather[fsdp]" in message
        assert "forward of micro-batch 0" in message


def bf16_error(world, case):
    gradients, expected = run_cases(world, {"": case})[""][2], case.reference()[1]
    return max(
        ((gradients[name] - expected[name]).norm() / expected[name].norm()).item() for name in expected
    )


def test_bf16_is_near_fp32():
    assert 1e-4 < bf16_error(World.join("cpu", 60), Case({"precision": "bf16"})) < 0.1


def test_a_batch_of_another_shape_is_refused():
    step = parallelize(
        small_llama(), Case().config, global_batch_size=4, micro_batch_size=2, seq_len=8, device="cpu"
    )
    tokens = torch.zeros(4, 9, dtype=torch.int64)
    with pytest.raises(InputError, match=r"takes integers of shape \[4, 8\]"):
        step(tokens, tokens)
    result = step(tokens[:, :8], tokens[:, :8] - 100)
    assert (result.loss, result.grad_norm, result.num_tokens) == (0, 0, 0)


def test_random_ops_draw_by_the_step_and_leave_the_callers_generator_alone():
    case = Case(make=Mixing, shape={"way": "noise"})
    step = case.step(World.join("cpu", 60))
    before = torch.get_rng_state()
    first, second, again = (step(*case.feed(step), index=index).loss for index in (1, 2, 1))
    assert first == again != second
    assert torch.equal(torch.get_rng_state(), before)


def on_gpus(size, function, *args):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    return on_ranks(size, function, *args, device="cuda")[0]


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize("name", COMPILED)
def test_layouts_match_on_gpus(name):
    size, case = COMPILED[name]
    assert_matches(on_gpus(size, run_cases, {"": case})[""], case.reference())


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("cp", [1, 2])
def test_fused_attention_on_gpus(cp, packed):
    keys = {"precision": "bf16", "cp": {"size": cp}, "recompute": {"policy": "selective"}}
    assert on_gpus(cp, bf16_error, Case({**keys, **RESHARD, **REGIONAL}, packed=packed)) < 0.1


def without_synchronizing(world, case):
    step = case.step(world)
    losses = [step(*case.feed(step)).loss for _ in range(4)]
    torch.cuda.set_sync_debug_mode("error")
    losses.append(step(*case.feed(step)).loss)
    torch.cuda.set_sync_debug_mode("default")
    values = [loss.item() for loss in losses]
    world.transport.close()
    for group in world.transport._groups.values():  # This hangs while a CUDA graph holds the group.
        if group is not None:
            torch.distributed.destroy_process_group(group)
    return values


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_a_gpu_step_never_waits_for_the_device(size, cuda_graphs):
    case = Case({"inductor": {"mode": "regional", "cuda_graphs": cuda_graphs}})
    assert on_gpus(size, without_synchronizing, case) == pytest.approx([case.reference()[0]] * 5, rel=1e-5)
