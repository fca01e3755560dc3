import subprocess
import sys

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.pass_config import PassConfig, PassesConfig
from hyperlaunch.engine import toolchain
from hyperlaunch.engine.toolchain import check_toolchain
from hyperlaunch.errors import InputError
from hyperlaunch.report import trackers
from hyperlaunch.train.preflight import preflight, preflight_eval
from hyperlaunch.train.trainer import train
from tests.train.runs import run_here, small_overrides, small_run, token_file


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("eval.every=2", "eval.every=2 needs data.eval_path"),
        ("eval.max_samples=2", "eval.max_samples=2 needs data.eval_path"),
        ("eval.patience=2", "eval.patience=2 needs data.eval_path or data.eval_fraction"),
        ("checkpoint.keep_best=true", "checkpoint.keep_best=true needs data.eval_path"),
        ("eval.patience=2 data.eval_fraction=0.1", "evaluates only at its last step"),
        ("checkpoint.per_epoch=2", "checkpoint.per_epoch=2 needs train.epochs"),
        ("train.epochs=1 data.weights=[1]", "Remove data.weights"),
        ("train.steps=null", "the run has no end"),
        ("lr_schedule.warmup_ratio=0.1 lr_schedule.warmup_steps=2", "both set the warm-up"),
        ("optimizer.lr=0 optimizer.groups=[{match:mlp,lr:1}]", "optimizer.lr=0 leaves no schedule"),
        ("profile.steps=[7]", "profile.steps has 7"),
        ("checkpoint.init_from=nowhere", "checkpoint.init_from: .*nowhere does not exist"),
        ("log.wandb_project=demo", r"pip install 'hyperlaunch\[wandb\]'"),
        ("log.tensorboard=true", r"pip install 'hyperlaunch\[tensorboard\]'"),
        ("inductor.mode=regional", r"C\+\+ compiler, and CXX=no-such-compiler .* inductor.mode=none"),
        ("model.vocab_size=20", "beyond the model's vocabulary"),
    ],
)
def test_refusals(tmp_path, monkeypatch, override, message):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(trackers, "find_spec", lambda package: None)
    preflight(Job(small_run(tmp_path, "run")), 1)
    with pytest.raises(InputError, match=message):
        preflight(Job(small_run(tmp_path, "run", *override.split())), 1)
    assert not (tmp_path / "run").exists()


def test_what_compiling_needs_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("CC", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    check_toolchain(PassConfig(passes=PassesConfig(disable=("regional_inductor",))), "cpu")
    with pytest.raises(InputError, match=r"C\+\+ compiler, and .* is not on the PATH.*inductor.mode=none"):
        check_toolchain(PassConfig(), "cpu")
    monkeypatch.setattr(toolchain, "find_spec", lambda package: None)
    with pytest.raises(InputError, match="needs Triton"):
        check_toolchain(PassConfig(), "cuda")
    monkeypatch.setattr(toolchain, "find_spec", lambda package: True)
    with pytest.raises(InputError, match="a C compiler, and gcc is not"):
        check_toolchain(PassConfig(), "cuda")
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(toolchain.sysconfig, "get_config_var", lambda name: str(tmp_path))
    with pytest.raises(InputError, match=r"Python\.h"):
        check_toolchain(PassConfig(), "cuda")


def test_resume_conflicts_are_refused_before_any_rank(tmp_path, eager):
    run_here(train, small_run(tmp_path, "run", "train.steps=2"))
    preflight(Job(small_run(tmp_path, "run")), 2)
    for name, override, message in (
        ("run", "model.dim=32", "model.dim was 16 and is 32"),
        ("run", f"data.path={token_file(tmp_path / 'other.npy', 20, seed=1)}", "training data differs"),
        ("run", "train.steps=1", "is at step 2"),
        ("run/checkpoints/step-00000002", "train.steps=3", "is a checkpoint"),
    ):
        with pytest.raises(InputError, match=message):
            preflight(Job(small_run(tmp_path, name, override)), 1)
    with pytest.raises(InputError, match=r"Add data\.eval_path"):
        preflight_eval(Job(small_run(tmp_path, "run")), 1)


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "provenance.json"])
def test_files_of_the_user_are_not_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}\n')
    with pytest.raises(InputError, match=f"holds a {name} that training would replace"):
        preflight(Job(small_run(tmp_path, ".")), 1)


def test_a_model_that_may_not_fit_is_planned_before_its_data_is_read(tmp_path, monkeypatch):
    def refuse(job, model, batch, world_size, hardware):
        raise InputError(f"{model.vocab_size} tokens, {batch.seq_len} long, {world_size} ranks")

    monkeypatch.setattr("hyperlaunch.plan.fit.refuse_if_too_large", refuse)
    preflight(Job(small_run(tmp_path, "run")), 2)
    (tmp_path / "train.npy").write_text("broken")
    with pytest.raises(InputError, match="33 tokens, 8 long, 2 ranks"):
        preflight(Job(small_run(tmp_path, "run", "model.dim=32768")), 2)
    with pytest.raises(InputError, match=r"train\.npy"):
        preflight(Job(small_run(tmp_path, "run", "model.dim=32768", "train.check_memory=false")), 2)


@pytest.mark.ranks
def test_a_small_model_needs_no_torch(tmp_path):
    script = (
        "import sys; from hyperlaunch.config.compose import compose; "
        "from hyperlaunch.config.job import Job; from hyperlaunch.train.preflight import preflight; "
        "preflight(Job(compose(['+recipe=tiny', *sys.argv[1:]])), 2); sys.exit('torch' in sys.modules)"
    )
    overrides = [each for each in small_overrides(tmp_path, "run") if not each.startswith("model.")]
    subprocess.run([sys.executable, "-c", script, *overrides], check=True)
