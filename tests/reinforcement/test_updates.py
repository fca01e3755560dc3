"""A run's updates are those of the formula on its stored rollouts, on every axis and with every option."""

import pytest
import torch
import transformers

from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.ranks import on_ranks
from tests.recurrent.hybrids import save_hybrid
from tests.reinforcement.making import (
    REWARDS,
    VOCABULARY,
    assert_follows_the_formula,
    job_of,
    stored,
    trained_weights,
    write_model,
    write_tokenizer,
)
from tests.train.runs import column, rows, run_here
from tests.train.test_layouts import in_turn

pytestmark = pytest.mark.long
PASSED = "The layout computes what one process would.\n"
DAPO = "objective.updates_per_step=3 objective.clip_low=0.05 objective.clip_high=0.1 objective.cut_off=mask"
DAPO += " objective.overlong_tokens=4 optimizer.lr=0.02"
EVERYTHING = f"{DAPO} objective.kl_weight=0.3 generation.temperature=1.3 loss.chunk_mb=0.001"
DISTILL = "objective=distill objective.on_policy=true objective.teacher={folder}/teacher"
DISTILL += " objective.divergence=reverse objective.temperature=2 generation.temperature=0.8"
AXES = {
    "fsdp": "fsdp.reshard_after_forward=true train.micro_batch_size=2",
    "replicas": "fsdp.enabled=false lora.rank=2",
    "tp": "tp.size=2",
    "cp": "cp.size=2",
    "pp": "pp.stages=2",
    "eager": "engine=eager",
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def check_here(folder, *keys):
    job = job_of(folder, "run", *keys)
    run_here(train, job)
    assert_follows_the_formula(job)
    assert max(column(job.folder, "sampler_gap")) < 1e-4
    return rows(job.folder)


def check_on_two_ranks(folder, *cases):
    jobs = [
        job_of(folder, f"run{n}", keys, "launch.nproc_per_node=2", world_size=2)
        for n, keys in enumerate(cases)
    ]
    shown = on_ranks(2, in_turn, [(entry, job) for job in jobs for entry in (train, verify)])[0]
    assert all(said.endswith(PASSED) for said in shown[1::2])
    for job in jobs:
        assert_follows_the_formula(job)
        assert max(column(job.folder, "sampler_gap")) < 1e-4


def test_the_default_loss_runs_trees_and_leaves_out_equal_groups(folder):
    """Step 2 has only equal groups. Momentum and decay still move the weights in it."""
    keys = f"objective.rewards=[{REWARDS}.flat_in_step_two] optimizer.momentum=0.9 optimizer.weight_decay=0.1"
    found = check_here(folder, keys, "train.steps=3 train.seq_len=80")
    for row in (found[0], found[2]):
        answers = stored(folder / "run", row["step"])
        groups = [[x for x in answers if x["group"] == group] for group in range(4)]
        trained = [group for group in groups if len({x["reward"] for x in group}) > 1]
        assert len(answers) == 16 and trained
        sizes = [len(x[0]["prompt_ids"]) - 1 + sum(len(y["completion_ids"]) for y in x) for x in trained]
        assert row["real_tokens"] <= sum(sizes)
    assert found[0]["equal_groups"] + found[2]["equal_groups"] > 0
    assert (found[1]["equal_groups"], found[1]["grad_norm"]) == (1, 0) and found[1]["counted_tokens"] <= 10


def test_all_options_at_once(folder):
    found = check_here(folder, EVERYTHING, "engine=eager loss.chunk_mb=null")
    assert found[0]["clipped"] > 0 and found[1]["kl"] > 0
    for row in stored(folder / "run", 1):
        penalty = -max(len(row["completion_ids"]) - 6, 0) / 4
        assert row["reward"] == pytest.approx(row["rewards"]["share_of_even"] + penalty)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "objective.scale_rewards=none objective.normalize=max_tokens data.pack=false"
        " train.micro_batch_size=3",
        "objective.scale_rewards=step objective.normalize=answer objective.cut_off=mask"
        " data.share_prefixes=false",
        "lora.rank=2 model.quantize=nf4 objective.kl_weight=0.5 optimizer.lr=1",
        "generation.max_tokens=2 objective.prompts_per_step=9 train.seq_len=32 objective.updates_per_step=2",
    ],
)
def test_other_options(folder, keys):
    check_here(folder, keys)


@pytest.mark.slow
def test_a_models_own_dropout_is_off(folder):
    write_model(folder / "base", "gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    check_here(folder, "objective.updates_per_step=2")


@pytest.mark.slow
def test_experts_that_are_balanced_and_a_model_that_cannot_be_packed(folder):
    write_model(folder / "base", "qwen3_moe", **EXPERTS)
    job = job_of(folder, "balanced", "moe.aux_loss_weight=0.01 engine=eager")
    assert "Each answer is trained with a copy of its prompt" in run_here(train, job)
    assert min(column(job.folder, "moe_aux_loss")) > 0.5
    config = transformers.MambaConfig(hidden_size=16, num_hidden_layers=1, **VOCABULARY)
    transformers.MambaForCausalLM(config).save_pretrained(folder / "base")
    (folder / "base/generation_config.json").unlink()
    assert not job_of(folder, "run").recipe.data.pack
    check_here(folder, "train.steps=1")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_hybrids(folder, family):
    save_hybrid(family, folder / "base", **VOCABULARY)
    write_tokenizer(folder / "base")
    check_here(folder, "optimizer.lr=0.02")


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("axis", AXES)
def test_each_axis(folder, axis):
    unchunked = "loss.chunk_mb=null" * (axis == "eager")
    check_on_two_ranks(folder, f"{EVERYTHING} {AXES[axis]} {unchunked}")


@pytest.mark.ranks
@pytest.mark.slow
def test_experts_and_distillation_on_two_ranks(folder):
    write_model(folder / "mixture", "qwen3_moe", **EXPERTS)
    write_model(folder / "teacher", "qwen3")
    check_on_two_ranks(folder, "model.pretrained={folder}/mixture ep.size=2", f"{DISTILL} tp.size=2")


def test_distillation(folder):
    write_model(folder / "teacher", "qwen3")
    check_here(folder, DISTILL, "engine=eager data.eval_fraction=0.3")
    (evaluated,) = rows(folder / "run", "eval")
    assert evaluated["eval_loss"] == pytest.approx(4 * evaluated["eval_kl"]) and evaluated["eval_kl"] > 0


@pytest.mark.slow
@pytest.mark.ranks
def test_a_student_may_draw_a_spare_row_that_its_teacher_lacks(folder):
    write_model(folder / "base", vocab_size=16)
    write_model(folder / "teacher", "qwen3")
    check_here(folder, DISTILL, "engine=eager")
    assert any(max(row["completion_ids"][:-1], default=0) > 10 for row in stored(folder / "run", 1))
    check_on_two_ranks(folder, f"{DISTILL} cp.size=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "theirs"),
    [
        ("", {}),
        (
            "objective.scale_rewards=none objective.normalize=max_tokens",
            {"loss_type": "dr_grpo", "scale_rewards": "none"},
        ),
        (
            "objective.normalize=answer objective.kl_weight=0.3 objective.updates_per_step=3"
            " objective.clip_high=0.05 objective.cut_off=mask generation.temperature=0.7",
            {"loss_type": "grpo", "beta": 0.3, "num_iterations": 3, "epsilon_high": 0.05, "temperature": 0.7}
            | {"mask_truncated_completions": True},
        ),
    ],
)
def test_trl_makes_the_same_update_from_the_same_rollouts(folder, go, keys, theirs):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    go("run", keys, "engine=graph train.steps=1")
    answers = stored(folder / "run", 1)
    config = trl.GRPOConfig(
        str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=10,
        **theirs | {"max_steps": theirs.get("num_iterations", 1)},
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    start = {name: x.detach().clone() for name, x in model.named_parameters()}
    trl.GRPOTrainer(
        model,
        reward_funcs=lambda **_: [x["reward"] for x in answers],
        args=config,
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}] * 4),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "base", pad_token="<end>"),
        rollout_func=lambda *_: {
            x: [row[x] for row in answers] for x in ("prompt_ids", "completion_ids", "logprobs")
        },
    ).train()
    ours = trained_weights(folder / "run", start)
    error = max(
        ((ours[name] - x).norm() / (x - start[name]).norm()).item() for name, x in model.named_parameters()
    )
    print(f"{error:.1e} of TRL's update")
    assert error < 1e-3
