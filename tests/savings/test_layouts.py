"""The ways to save memory, and the optimizers, on real ranks."""

import pytest

from hyperlaunch.engine.toolchain import has_float8_on_cpus
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.observed import observe
from tests.pairwise import slow
from tests.plan.planning import SMALL, plan_of
from tests.ranks import on_ranks
from tests.savings.small import MIXTURE, OFFLOADS, run_of
from tests.train.runs import column, run_here
from tests.train.test_layouts import in_turn

pytestmark = pytest.mark.ranks
QLORA, FULL = "lora.rank=4 model.quantize=nf4", "recompute.policy=full"
# Its first steps are ten times the rate. At 1e-2 the loss rises, and rounding grows tenfold in a step.
RMSPROP = "optimizer._target_=torch.optim.RMSprop optimizer.lr=1e-3"
ON_TWO = [
    f"{QLORA} {OFFLOADS} {FULL} recompute.slice_tokens=16",
    "precision=fp8 optimizer=muon tp.size=2 model.num_layers=1",
]
MORE_ON_TWO = [
    f"optimizer=muon {MIXTURE} ep.size=2 model.num_layers=1",
    f"{QLORA} tp.size=2 recompute.slice_tokens=16",
    f"{QLORA} {MIXTURE} ep.size=2 {OFFLOADS}",
    "lora.rank=4 model.quantize=int8 cp.size=2 precision=fp8",
    "optimizer=muon fsdp.enabled=false optimizer.state_dtype=int8",
    f"optimizer=muon pp.stages=2 pp.schedule=zero_bubble model.tie_embeddings=true {OFFLOADS}",
    "optimizer._target_=torch.optim.RMSprop precision=fp8 fsdp.reshard_after_forward=true",
    f"{QLORA} {OFFLOADS} {FULL} recompute.slice_tokens=16 inductor.mode=regional",
    "precision=fp8 inductor.mode=regional recompute.policy=selective",
]
ON_FOUR = [
    "optimizer=muon fsdp.replicas=2 tp.size=2",
    f"optimizer=muon {MIXTURE} ep.size=2 model.num_experts=2 model.experts_per_token=1",
    f"{QLORA} pp.stages=2 tp.size=2 {OFFLOADS}",
    f"precision=fp8 cp.size=2 {MIXTURE} ep.size=2 {OFFLOADS}",
]


@pytest.mark.parametrize(
    ("size", "layouts"),
    [(2, ON_TWO), slow(2, MORE_ON_TWO), slow(4, ON_FOUR)],
    ids=["two", "more on two", "four"],
)
def test_each_layout_passes_verify(size, layouts, tmp_path):
    layouts = [keys for keys in layouts if has_float8_on_cpus() or "fp8" not in keys]
    for said in on_ranks(size, in_turn, [(verify, run_of(tmp_path, "unused", keys)) for keys in layouts])[0]:
        assert "The optimizer's worst update" in said
        assert said.endswith("The layout computes what one process would.\n")


@pytest.mark.slow
def test_an_optimizer_that_mixes_elements_is_refused(tmp_path):
    run = run_of(tmp_path, "unused", "optimizer._target_=tests.savings.test_optimizers.ByNorm")
    with pytest.raises(AssertionError, match="ByNorm does not treat each element alone"):
        on_ranks(2, in_turn, [(train, run)])


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer.state_dtype=int8",
        *map(slow, ("", "optimizer=muon optimizer.state_dtype=bf16", f"{QLORA} {FULL}", "pp.stages=2")),
    ],
)
def test_offloading_and_resuming_change_no_bit(keys, tmp_path):
    parts = [("plain", keys), ("parts", f"{keys} {OFFLOADS} train.steps=3"), ("parts", f"{keys} {OFFLOADS}")]
    on_ranks(2, in_turn, [(train, run_of(tmp_path, *part)) for part in parts])
    for name in ("loss", "grad_norm"):
        assert column(tmp_path / "parts", name) == column(tmp_path / "plain", name)


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["optimizer=muon", "optimizer.state_dtype=int8", QLORA, RMSPROP])
def test_a_run_resumes_on_other_layouts(keys, tmp_path):
    run_here(train, run_of(tmp_path, "whole", keys))
    parts = ("train.steps=2 tp.size=2", "train.steps=4")
    on_ranks(2, in_turn, [(train, run_of(tmp_path, "parts", f"{keys} {part}")) for part in parts])
    run_here(train, run_of(tmp_path, "parts", keys))
    assert column(tmp_path / "parts") == pytest.approx(column(tmp_path / "whole"), rel=1e-4)


@pytest.mark.slow
def test_the_plans_memory_is_within_five_percent():
    wide = ["hardware=cpu", "model.dim=256", "model.ffn_dim=1024", "train.seq_len=256", "model.num_layers=4"]
    layouts = [
        QLORA,
        f"lora.rank=4 model.quantize=int8 {FULL} fsdp.reshard_after_forward=true",
        *(f"optimizer.state_dtype={kind} train.seq_len=16" for kind in ("bf16", "int8")),
        "optimizer=muon train.seq_len=16",
        *OFFLOADS.split(),
        f"{FULL} recompute.slice_tokens=64",
        *["precision=fp8"] * has_float8_on_cpus(),
    ]
    given = [dict(key.split("=") for key in (*SMALL, *wide, *keys.split())) for keys in layouts]
    commands = [[f"{key}={value}" for key, value in each.items()] for each in given]
    seen = [peak for _, peak in on_ranks(2, observe, commands)[0]]
    planned = [plan_of(*command).ranks[0].peak_bytes for command in commands]
    assert dict(zip(layouts, planned, strict=True)) == pytest.approx(
        dict(zip(layouts, seen, strict=True)), rel=0.05
    )
