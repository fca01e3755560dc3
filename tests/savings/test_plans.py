"""What the ways to save memory do to a graph and to a plan, and what is refused."""

import pytest
import torch

from hyperlaunch.compat import SCALED_MM
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.engine import toolchain
from hyperlaunch.errors import InputError
from hyperlaunch.graph.lowering.low_precision import FLOAT8, float8_linear, weight_in_float8
from hyperlaunch.plan import fit
from hyperlaunch.plan.advice import advise
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.known_models import with_known_shape
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.tasks.build import model_of
from tests.layouts import launches
from tests.plan.planning import SMALL, WIDE, plan_of
from tests.savings.small import graph_of

QLORA_70B = "+recipe=llama8b_qlora model=llama70b offload.weights=true"
QWEN3_32B = "model.vocab_size=151936 model.dim=5120 model.num_layers=64 model.num_heads=64 model.head_dim=128"
QWEN3_32B += " model.ffn_dim=25600 model.qk_norm=true"
WHOLE_8B = "+recipe=llama8b offload.optimizer=true recompute.policy=full"


def test_float8_is_refused_on_cpus_whose_torch_lacks_it(monkeypatch):
    monkeypatch.setattr(toolchain, "has_float8_on_cpus", lambda: False)
    config = compose(["+recipe=tiny", "precision=fp8", "inductor.mode=none"]).pass_config
    toolchain.check_toolchain(config, "cuda")
    with pytest.raises(InputError, match="precision=fp8 on CPUs needs torch"):
        toolchain.check_toolchain(config, "cpu")


@pytest.mark.skipif(not toolchain.has_float8_on_cpus(), reason="this torch has no row-wise Float8 on CPUs")
def test_a_float8_linear_layer_has_the_error_of_three_bits_even_for_tiny_rows():
    torch.manual_seed(0)
    x = (torch.randn(32, 64) * torch.logspace(-8, 0, 32)[:, None]).bfloat16().requires_grad_()
    weight, gradient = torch.randn(48, 64).bfloat16().requires_grad_(), 1e-7 * torch.randn(32, 48).bfloat16()
    results = float8_linear(x, weight, *weight_in_float8(weight.detach())), x @ weight.T
    ours, plain = ((y, *torch.autograd.grad(y, (x, weight), gradient)) for y in results)
    for found, expected in zip(ours, plain, strict=True):
        errors = (found - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        assert errors.mean() > 0.01 and errors.max() < 0.1


def test_a_shard_gives_the_float8_of_the_gathered_weight():
    weight = torch.randn(48, 64, generator=torch.Generator().manual_seed(0))
    for of_shard, whole in zip(
        weight_in_float8(weight[:16]), weight_in_float8(weight.bfloat16()), strict=True
    ):
        assert of_shard.float().equal(whole[:16].float())


@pytest.mark.long
def test_the_blocks_weights_are_gathered_in_float8():
    step = graph_of("precision=fp8 model.num_kv_heads=2")
    gathered = [x.dtype for node in launches(step, "all_gather") for x in node.meta["val"]]
    assert gathered.count(FLOAT8) == 2 * 7
    assert sum(node.target is SCALED_MM for node in step.nodes()) == 2 * 7 * 3


@pytest.mark.slow
def test_copies_hide_behind_compute():
    keys = [*WIDE, "model.num_layers=4", "model.vocab_size=256", "recompute.policy=full", "lora.rank=1"]
    keys += ["offload.activations=true", "offload.weights=true", "hardware.devices_per_node=1"]
    keys += ["train.global_batch_size=1"]
    hidden, exposed = (plan_of(*keys, f"overlap.enabled={x}").ranks[0].clock.exposed_s for x in (True, False))
    assert hidden < 0.5 * exposed


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.quantize=nf4", "Add lora.rank=16"),
        ("model.quantize=int8 model.freeze=[lm_head]", "quantized weights cannot train"),
        ("optimizer=sgd offload.optimizer=true", "SGD without momentum"),
        ("optimizer=sgd optimizer.state_dtype=int8", "SGD without momentum"),
        ("optimizer._target_=torch.optim.Adam offload.weights=true", "only the built-in optimizers"),
        ("optimizer._target_=torch.optim.Adam +optimizer.args.lr=1", "Use optimizer.lr"),
        ("optimizer._target_=torch.optim.Adam +optimizer.args.beta=1", "Check optimizer.args"),
        ("optimizer._target_=tests.savings.test_optimizers.WithCallback", "keeps callback"),
        (
            "recompute.slice_tokens=16 model.kind=shift train.seq_len=16 train.micro_batch_size=2",
            "nothing to",
        ),
        ("optimizer=muon model.freeze=[model.layers]", "finds no matrix"),
        ("precision=fp8 hardware=a100 hardware.devices_per_node=1", "a100 does not"),
        ("precision=bf16 hardware=t4", "Use precision=auto"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        plan_of(*SMALL, *keys.split())


def test_more_pinned_memory_than_the_host_has_is_refused():
    run = compose([*SMALL, "offload.optimizer=true", "hardware=cpu", "hardware.host_memory_gib=0.0001"])
    job = Job(run)
    with pytest.raises(InputError, match=r"would pin.* Offload less"):
        fit.refuse_if_too_large(job, model_of(job, weights=False), run.batch_shape(False), 1, run.hardware)


def test_the_host_must_also_hold_the_copy_of_a_save():
    plan = plan_of(*SMALL, "offload.optimizer=true", "hardware=l4", "hardware.host_memory_gib=0.002")
    assert plan.host_needs == pytest.approx((8 + 12) * plan.num_parameters, rel=0.01)
    assert plan.host_bytes < plan.machine.host_bytes and not plan.fits


@pytest.mark.slow
def test_the_advice_offloads_before_it_changes_the_numbers():
    keys = ["+recipe=llama8b", "model.num_layers=1", "train.seq_len=512", "hardware=rtx4090"]
    for memory_gib, words in ((16, "offload.optimizer=true"), (5, "lora.rank=16")):
        plan = plan_of(*keys, f"hardware.memory_gib={memory_gib}")
        advice = advise(plan, model_of(plan.job, weights=False))
        assert words in advice and ("lora" in advice) == ("lora" in words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "most_gib"),
    [
        ("+recipe=llama8b_qlora hardware=rtx4090", 8),
        ("+recipe=llama8b_qlora hardware=rtx4090 train.seq_len=80000 train.global_batch_size=1", 24),
        (f"+recipe=llama8b_qlora model=llama8b {QWEN3_32B} hardware=rtx4090", 23),
        (f"{QLORA_70B} hardware=rtx4090 hardware.devices_per_node=2", 24),
        (
            f"{WHOLE_8B} hardware=h100 hardware.devices_per_node=1",
            80,
        ),
    ],
)
def test_large_models_fit_small_cards(keys, most_gib):
    job = with_known_shape(Job(compose(keys.split())))
    batch = job.recipe.batch_shape(packed="qlora" in keys)
    plan = make_plan(job, model_of(job, weights=False), batch, machine_for(job))
    print(f"{plan.fullest.needed_bytes / 2**30:.1f} GiB, and {plan.host_bytes / 2**30:.1f} pinned")
    assert plan.fits and plan.fullest.needed_bytes <= most_gib * 2**30
