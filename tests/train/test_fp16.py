"""Runs in fp16."""

import pytest
import torch

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.engine import loss_scale
from hyperlaunch.run_folder.checkpoint.manifest import Manifest
from hyperlaunch.run_folder.folder import RunFolder
from hyperlaunch.run_folder.health import Diverged
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify_on_random_tokens
from tests.objectives.pair_files import run_of
from tests.plan.planning import plan_of
from tests.train.runs import column, rows, run_here, small_run

pytestmark = pytest.mark.long
FP16 = ("precision=fp16", "train.micro_batch_size=3", "lr_schedule.kind=constant")


@pytest.fixture(autouse=True)
def restless_scale(monkeypatch):
    """It soon tries to rise again."""
    monkeypatch.setattr(loss_scale, "_STEPS_TO_DOUBLE", 2)


@pytest.mark.parametrize(
    "keys",
    [
        "",
        pytest.param("optimizer=muon offload.optimizer=true offload.weights=true", marks=pytest.mark.slow),
        "optimizer._target_=torch.optim.RMSprop",
        pytest.param(
            "lora.rank=4 model.dim=64 model.ffn_dim=64 model.quantize=nf4 optimizer.state_dtype=int8",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_skips_what_overflows_and_resumes_exactly(go, tmp_path, monkeypatch, keys):
    monkeypatch.setattr(loss_scale, "FIRST_SCALE", 2.0**22)
    keys = (*FP16, *keys.split())
    said = go("whole", *keys, "train.steps=14")
    assert "Step 1 overflowed fp16 and was skipped" in said and "diverged" not in said
    norms, scales = (column(tmp_path / "whole", name) for name in ("grad_norm", "loss_scale"))
    assert norms[0] is None and scales[1] == scales[0] / 2 and any(norms)
    first_good = next(number for number, norm in enumerate(norms, 1) if norm)
    go("parts", *keys, f"train.steps={first_good}")
    go("parts", *keys, "train.steps=14")
    for name in ("loss", "grad_norm", "loss_scale"):
        assert column(tmp_path / "parts", name) == column(tmp_path / "whole", name)


def test_a_resume_may_change_the_precision(go, tmp_path, monkeypatch):
    go("run", *FP16, "precision=fp32", "train.steps=1")
    monkeypatch.setattr(loss_scale, "FIRST_SCALE", 2.0**24)
    assert "precision was fp32 and is fp16" in go("run", *FP16, "train.steps=2")
    assert Manifest.read(tmp_path / "run/checkpoints/step-00000002").progress.precision == "fp16"
    # The skipped step has a loss, which speaks for the checkpoint before it.
    with RunFolder.open(Job(small_run(tmp_path, "run")), World(torch.device("cpu"), 60)) as folder:
        assert folder._read_health(2).last_healthy == 1
    go("run", *FP16, "precision=bf16", "train.steps=3")
    assert [row.get("loss_scale") for row in rows(tmp_path / "run")] == [None, 2**24, None]
    assert Manifest.read(tmp_path / "run/checkpoints/step-00000003").progress.loss_scale is None


@pytest.mark.slow
def test_dpo_knows_its_starting_model_again_in_fp16(tmp_path):
    keys = "objective=dpo lora.rank=4"
    run_here(train, run_of(tmp_path, "run", keys, "train.steps=1"))
    said = run_here(train, run_of(tmp_path, "run", keys, "train.steps=3 precision=fp16"))
    assert "Computing the starting model's" in said and len(rows(tmp_path / "run")) == 3


def test_a_model_that_overflows_in_forward_stops_with_the_way_out(go, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST_SCALE", 2.0**8)
    with pytest.raises(Diverged, match=r"Step 2 has loss nan.*use precision=fp32"):
        go("run", *FP16, "optimizer.lr=1000")


def test_verify_checks_fp16_at_a_scale_that_does_not_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST_SCALE", 2.0**24)
    said = run_here(verify_on_random_tokens, small_run(tmp_path, "run", *FP16))
    assert "In fp16 the loss is off by" in said and "computes what one process would" in said


def test_verify_takes_a_model_that_masks_with_a_number_beyond_fp16():
    keys = ("model._target_=tests.engine.test_fp16.Masking", "+model.args.gain=1", "train.seq_len=8")
    run = compose([*keys, "train.global_batch_size=3", "inductor.mode=none", "launch.device=cpu", *FP16])
    assert "In fp16 the loss is off by" in run_here(verify_on_random_tokens, run)


def test_a_t4_is_planned_at_its_rate_and_size_in_fp16():
    keys = ("+recipe=llama8b", "model.num_layers=2", "lora.rank=16", "train.seq_len=2048", "hardware=t4")
    usual, wide = plan_of(*keys), plan_of(*keys, "precision=fp32")
    assert usual.target.dtype == torch.float16
    assert usual.step_s < wide.step_s / 3 and usual.fullest.peak_bytes < 0.7 * wide.fullest.peak_bytes
