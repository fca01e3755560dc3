"""The eager engine, against plain PyTorch and against the graph engine."""

import io
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from hyperlaunch.cli.main import main
from hyperlaunch.config.compose import compose
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.engine import dynamic_models
from tests.ranks import on_ranks
from tests.train.runs import column, job_of, rows, run_here, small_run, token_file

NUM_STEPS, BATCH_SIZE = 6, 4
CHATS = ("data.path=examples/chat.jsonl", "model.vocab_size=256", "train.seq_len=256")
PAIRS = ("objective=dpo", "data.path=examples/pairs.jsonl", "model.vocab_size=256", "train.seq_len=256")
EXPERTS = ("model.num_experts=4", "model.router=sigmoid", "moe.aux_loss_weight=0.1", "moe.bias_rate=0.01")


def overrides_of(folder, name, model, *overrides):
    data = token_file(folder / "tokens.npy", NUM_STEPS * BATCH_SIZE)
    keys = f"model._target_=tests.engine.dynamic_models.{model} data.shuffle=false train.seq_len=8"
    keys += f" train.global_batch_size={BATCH_SIZE} train.steps={NUM_STEPS} launch.device=cpu"
    keys += " optimizer.lr=0.01 optimizer.weight_decay=0.1 checkpoint.keep=0"
    return [*keys.split(), f"data.path={data}", f"run.dir={folder / name}", *overrides]


def run_of(*args):
    return compose(overrides_of(*args))


def plain_pytorch(folder, model, micro_batch_size=1):
    """The losses, and the model."""
    run_here(train, run_of(folder, "start", model, "train.steps=0"))
    module, start = getattr(dynamic_models, model)(), open_weights(folder / "start")
    module.load_state_dict({name: start.whole(name, torch.float32) for name in start.shapes}, strict=False)
    optimizer = torch.optim.AdamW(module.parameters(), 0.01, (0.9, 0.95), weight_decay=0.1)
    stream, losses = torch.from_numpy(np.load(folder / "tokens.npy")).long(), []
    for batch in stream.unfold(0, 9, 8).split(BATCH_SIZE):
        losses.append(0.0)
        for part in batch.split(micro_batch_size):
            loss = F.cross_entropy(module(part[:, :-1]).mT, part[:, 1:]) * len(part) / BATCH_SIZE
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses, module


def assert_same_weights(folder, module):
    saved = open_weights(folder)
    for name in saved.shapes:
        expected = module.state_dict()[name]
        torch.testing.assert_close(saved.whole(name, expected.dtype), expected, rtol=1e-3, atol=1e-4)


def each_in_turn(world, jobs):
    """What each said, or why it was refused."""
    results = []
    for entry, job in jobs:
        supervisor = Supervisor(io.StringIO())
        try:
            entry(job, world, supervisor)
            results.append(supervisor.console.getvalue())
        except InputError as error:
            results.append(str(error))
    return results


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("Branching", ["train.micro_batch_size=2"]),
        ("Branching", ["recompute.policy=selective"]),
        ("Hooked", []),
        ("MovesItsWeight", []),
        ("Stateful", ["train.micro_batch_size=2"]),
        ("Stateful", ["train.micro_batch_size=2", "recompute.policy=full"]),
    ],
)
@pytest.mark.long
def test_it_trains_and_resumes_as_plain_pytorch_does(tmp_path, model, keys):
    said = run_here(train, run_of(tmp_path, "run", model, *keys, "train.steps=3"))
    assert "dynamic_models.py:" in said or "changes blocks.0" in said
    assert "Training with the eager engine" in said and "slower" in said
    run = run_of(tmp_path, "run", model, *keys)
    run_here(train, run)
    losses, module = plain_pytorch(tmp_path, model, run.train.micro_batch_size)
    assert column(tmp_path / "run") == pytest.approx(losses, rel=1e-5)
    if model != "Stateful":  # Ahead of a BatchNorm, a bias gets only rounding noise, which Adam follows.
        assert_same_weights(tmp_path / "run", module)


@pytest.mark.long
def test_a_resume_is_exact_with_state_random_numbers_and_evaluations(tmp_path):
    held_out = token_file(tmp_path / "held_out.npy", 5, seed=1)
    keys = "+model.args.noise=0.2", f"data.eval_path={held_out}", "eval.every=1", "recompute.policy=full"
    said = run_here(train, run_of(tmp_path, "whole", "Stateful", *keys))
    assert "blocks.0.norm normalizes over a micro-batch" in said and "depend on the number of ranks" in said
    for steps in (2, NUM_STEPS):
        run_here(train, run_of(tmp_path, "parts", "Stateful", *keys, f"train.steps={steps}"))
    assert column(tmp_path / "parts") == column(tmp_path / "whole")
    assert rows(tmp_path / "parts", "eval") == rows(tmp_path / "whole", "eval")
    loss = rows(tmp_path / "whole", "eval")[-1]["eval_loss"]
    assert f"eval loss {loss:.6f}" in run_here(evaluate_run, run_of(tmp_path, "whole", "Stateful", *keys))

    export(tmp_path / "whole", tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert exported["blocks.0.norm.num_batches_tracked"] == NUM_STEPS * BATCH_SIZE


@pytest.mark.parametrize(
    "keys",
    [
        (*CHATS, "train.micro_batch_size=2", "objective.z_loss=0.01", "optimizer=muon"),
        (*CHATS, "lora.rank=2", "model.quantize=nf4", "recompute.policy=full", "optimizer.state_dtype=int8"),
        (*CHATS, *EXPERTS),
        (*PAIRS, "lora.rank=2"),
    ],
    ids=["packed", "qlora", "experts", "dpo"],
)
@pytest.mark.long
def test_a_run_may_change_its_engine_on_a_resume(tmp_path, keys):
    keys = (*keys, "train.global_batch_size=2", "model.num_layers=1" if "dpo" in keys[0] else "run.seed=0")
    run_here(train, small_run(tmp_path, "eager", *keys, "engine=eager", "train.steps=4"))
    run_here(train, small_run(tmp_path, "both", *keys, "engine=graph", "train.steps=2"))
    said = run_here(train, small_run(tmp_path, "both", *keys, "engine=eager", "train.steps=4"))
    assert "engine was graph and is eager" in said
    for key in ("loss", "grad_norm", "counted_tokens"):
        assert column(tmp_path / "both", key) == pytest.approx(column(tmp_path / "eager", key), rel=2e-4)


@pytest.mark.parametrize("key", ["tp.size=2", "cp.size=2", "pp.stages=2", "ep.size=2", "precision=fp8"])
def test_what_needs_a_graph_is_refused_with_the_line_that_prevents_one(tmp_path, key):
    with pytest.raises(
        InputError, match=rf"dynamic_models\.py:\d+: the model can't be captured.*remove {key}"
    ):
        job_of(run_of(tmp_path, "run", "Branching", key))
    with pytest.raises(InputError, match=f"{key} needs a captured step"):
        run_of(tmp_path, "run", "Branching", key, "engine=eager")


def test_a_plan_and_the_graph_engine_are_refused_with_that_line(tmp_path, capsys):
    with pytest.raises(InputError, match=r"dynamic_models\.py:\d+: .*Or use engine=auto"):
        job_of(run_of(tmp_path, "run", "Branching", "engine=graph"))
    assert main(["plan", *overrides_of(tmp_path, "run", "Branching")]) == 2
    assert re.search(r"dynamic_models\.py:\d+: .*A plan reads the captured step", capsys.readouterr().err)


@pytest.mark.long
def test_recomputing_and_resuming_follow_generators_and_objects(tmp_path):
    run_here(train, run_of(tmp_path, "plain", "WithHelpers"))
    for steps in (3, NUM_STEPS):
        run_here(
            train, run_of(tmp_path, "again", "WithHelpers", "recompute.policy=full", f"train.steps={steps}")
        )
    assert column(tmp_path / "again") == column(tmp_path / "plain")


@pytest.mark.long
def test_a_model_gets_back_to_training_after_an_evaluation(tmp_path):
    held_out = token_file(tmp_path / "held_out.npy", 5, seed=1)
    run_here(train, run_of(tmp_path, "run", "MergesInEval", f"data.eval_path={held_out}", "eval.every=1"))
    assert column(tmp_path / "run") == pytest.approx(plain_pytorch(tmp_path, "MergesInEval")[0], rel=1e-5)


@pytest.mark.parametrize(("micro_batch_size", "num_calls"), [(1, 5), (2, 2)])
def test_batch_norm_sees_no_padding_and_no_lone_row(tmp_path, micro_batch_size, num_calls):
    keys = f"data.path={token_file(tmp_path / 'five.npy', 5)}", f"train.micro_batch_size={micro_batch_size}"
    said = run_here(train, run_of(tmp_path, "run", "Stateful", *keys, "train.epochs=1"))
    assert ("Step 2 leaves out its last sample" in said) == (micro_batch_size == 2)
    assert open_weights(tmp_path / "run").whole("blocks.0.norm.num_batches_tracked", torch.int64) == num_calls


def test_it_recomputes_packed_documents_in_bf16(tmp_path):
    keys = *CHATS, "engine=eager", "precision=bf16", "train.steps=2", "train.global_batch_size=2"
    for policy in ("none", "selective"):
        run_here(train, small_run(tmp_path, policy, *keys, f"recompute.policy={policy}"))
    assert column(tmp_path / "selective") == column(tmp_path / "none")


@pytest.mark.long
def test_a_loss_that_the_model_returns_is_not_dropped(tmp_path):
    with pytest.raises(InputError, match=r"item 1 of the model's result is a loss"):
        pairs = "data.path=examples/pairs.jsonl", "objective=dpo", "train.seq_len=256", "+model.args.size=256"
        run_here(train, run_of(tmp_path, "dpo", "WithPenalty", *pairs, "train.steps=1"))
    with pytest.raises(InputError, match=r"item 1 of the model's result is a loss"):
        run_here(train, run_of(tmp_path, "run", "WithPenalty"))
    run_here(train, run_of(tmp_path, "run", "WithPenalty", "+objective.aux_losses.1=0.5"))
    first = rows(tmp_path / "run")[0]
    assert first["loss"] == pytest.approx(first["cross_entropy"] + 0.5 * first["aux_1"])


@pytest.mark.ranks
def test_ranks_that_take_different_branches_match_plain_pytorch(tmp_path):
    layouts = {
        "kept": [],
        "resharded": ["fsdp.reshard_after_forward=true"],
        "recomputed": ["fsdp.reshard_after_forward=true", "recompute.policy=full", "fsdp.reduce_once=true"],
        "replicated": ["fsdp.enabled=false"],
    }
    held_out = f"data.eval_path={token_file(tmp_path / 'held_out.npy', 5, seed=1)}", "eval.every=2"
    jobs = [
        (train, run_of(tmp_path, name, "Branching", *keys, *held_out, "train.steps=4"))
        for name, keys in layouts.items()
    ]
    jobs += [(train, run_of(tmp_path, "hooked", "Hooked"))]
    jobs += [(train, run_of(tmp_path, "stateful", "Stateful", f"train.steps={steps}")) for steps in (3, 6)]
    jobs += [(train, run_of(tmp_path, "stateful at once", "Stateful"))]
    for engine in ("graph", "eager"):
        keys = (
            *CHATS,
            "lora.rank=2",
            "model.quantize=int8",
            "optimizer=muon",
            "fsdp.reshard_after_forward=true",
        )
        jobs.append((train, small_run(tmp_path, engine, *keys, f"engine={engine}", "train.steps=2")))
    in_16_bits = [run_of(tmp_path, f"{x} in bf16", x, "precision=bf16") for x in ("Branching", "Stateful")]
    jobs += [(train, run) for run in in_16_bits]
    for precision in ("bf16", "fp16"):
        jobs.append((verify, run_of(tmp_path, "unused", "Branching", f"precision={precision}")))
    jobs.append((train, run_of(tmp_path, "clamped", "ClampsLate")))
    *trained, in_bf16, in_fp16, clamped = on_ranks(2, each_in_turn, [(x, job_of(run)) for x, run in jobs])[0]
    assert all("Done." in said for said in trained), trained
    assert "computes what one process would" in in_bf16 and "In bf16" in in_bf16
    assert "computes what one process would" in in_fp16 and "In fp16" in in_fp16
    assert "changes its parameter blocks.0.inner.weight" in clamped

    losses, module = plain_pytorch(tmp_path, "Branching")
    evaluated = set()
    for name in layouts:
        run_here(train, run_of(tmp_path, name, "Branching", *held_out))
        assert column(tmp_path / name) == pytest.approx(losses, rel=1e-5), name
        assert_same_weights(tmp_path / name, module)
        evaluated.add(tuple(round(row["eval_loss"], 4) for row in rows(tmp_path / name, "eval")))
    assert len(evaluated) == 1
    shutil.rmtree(tmp_path / "start")
    assert column(tmp_path / "hooked") == pytest.approx(plain_pytorch(tmp_path, "Hooked")[0], rel=1e-5)
    run_here(train, run_of(tmp_path, "one in bf16", "Branching", "precision=bf16"))
    assert column(tmp_path / "Branching in bf16") == pytest.approx(column(tmp_path / "one in bf16"), rel=1e-4)
    assert column(tmp_path / "stateful") == column(tmp_path / "stateful at once")
    assert column(tmp_path / "eager") == pytest.approx(column(tmp_path / "graph"), rel=1e-5)
