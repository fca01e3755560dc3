"""A run that leaves out padding computes what one does that runs all of it."""

import random
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from hyperlaunch.data.samples import Samples
from hyperlaunch.engine import batches
from hyperlaunch.engine.eager.loss import StepLoss
from hyperlaunch.engine.graph import programs
from hyperlaunch.engine.graph.runner import Runner
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.pairwise import slow
from tests.ranks import on_ranks
from tests.train.runs import column, job_of, rows, run_here
from tests.train.test_layouts import in_turn

KEYS = "train.seq_len=512 train.global_batch_size=8 train.steps=null train.epochs=1 data.eval_fraction=0.2"
KEYS += " eval.per_epoch=0 optimizer.lr=0.01"
MIXED = "data.path={folder}/mixed.jsonl data.pack=false"
DROPOUT = "lora.rank=2 lora.dropout=0.2"
ALONE = {
    "dropout": f"{MIXED} {DROPOUT} train.micro_batch_size=2",
    "eager": f"{MIXED} engine=eager",
    "all weights": f"{MIXED} train.micro_batch_size=8",
    "short documents": "data.path={folder}/short.jsonl train.seq_len=4096 train.global_batch_size=2",
    "eager and packed": "data.path={folder}/short.jsonl engine=eager train.seq_len=1024",
    "pairs": "objective=dpo data.pack=false",
    "eager pairs": "objective=dpo engine=eager data.pack=false",
    "attention's dropout": f"{MIXED} model.pretrained={{folder}}/model train.micro_batch_size=2",
    "experts": f"{MIXED} model.num_experts=4 model.experts_per_token=2 moe.aux_loss_weight=0.1",
    "compiled": f"{MIXED} inductor.mode=regional train.global_batch_size=4",
}
TOGETHER = {
    "fsdp": f"{MIXED} fsdp.reshard_after_forward=true",
    "eager": f"{MIXED} engine=eager",
    "tp": f"{MIXED} {DROPOUT} tp.size=2",
    "cp": f"{MIXED} {DROPOUT} cp.size=2",
    "1f1b": f"{MIXED} pp.stages=2",
    "interleaved": f"{MIXED} pp.stages=2 pp.schedule=interleaved pp.chunks=2 model.num_layers=4",
    "zero bubble": f"{MIXED} pp.stages=2 pp.schedule=zero_bubble",
    "ep": f"{ALONE['experts']} ep.size=2",
    "pairs": "objective=dpo train.seq_len=256",
}


@pytest.fixture
def folder(tmp_path):
    draw = random.Random(0)

    def sample(length):
        return {"prompt": "ab ", "completion": "".join(draw.choices("abcdefgh", k=length))}

    save(tmp_path / "mixed.jsonl", [sample(draw.randint(5, 55 if n % 6 else 300)) for n in range(24)])
    save(tmp_path / "short.jsonl", [sample(draw.randint(1, 4)) for _ in range(200)])
    save(tmp_path / "pairs.jsonl", random_pairs(45))
    return tmp_path


def job(folder, name, keys, *more):
    if "model.pretrained" in keys and not (folder / "model").exists():
        save_random(folder / "model", "mistral", attention_dropout=0.2, sliding_window=32)
    return job_of(run_of(folder, name, KEYS, keys.format(folder=folder), *more))


def watched(entry, job, world, supervisor, is_trimmed=True):
    """Further programs cost nothing here. Writes how many tokens this rank has run."""
    num_tokens, call, run = [], Runner.__call__, StepLoss._run

    def graph(runner, batch, parts, index):
        num_tokens.extend(part.num_rows * part.shape.length for part in parts)
        return call(runner, batch, parts, index)

    def eager(loss, part, with_targets):
        num_tokens.append(part["tokens"].numel())
        return run(loss, part, with_targets)

    with ExitStack() as stack:
        stack.enter_context(patch.object(programs, "_price", lambda step: 1))
        stack.enter_context(patch.object(Runner, "__call__", graph))
        stack.enter_context(patch.object(StepLoss, "_run", eager))
        if not is_trimmed:
            stack.enter_context(patch.object(Samples, "longest", lambda _, seq_len: seq_len))
            stack.enter_context(patch.object(batches, "_lengths", lambda _, size, x, stop: [size] * len(x)))
        entry(job, world, supervisor)
    if entry is train:
        (job.folder / f"tokens{world.rank}").write_text(str(sum(num_tokens)))


def trimmed(*args):
    watched(train, *args)


def padded(*args):
    watched(train, *args, is_trimmed=False)


def verified(*args):
    watched(verify, *args)


def assert_alike(folder, name):
    own, whole = folder / f"{name}-trimmed", folder / f"{name}-padded"
    for field in ("loss", "grad_norm", "counted_tokens"):
        assert column(own, field) == pytest.approx(column(whole, field), rel=2e-5), field
    assert rows(own, "eval")[-1]["eval_loss"] == pytest.approx(rows(whole, "eval")[-1]["eval_loss"], rel=2e-5)
    assert int((own / "tokens0").read_text()) < 0.6 * int((whole / "tokens0").read_text())


@pytest.mark.long
@pytest.mark.parametrize("name", [x if x in ("dropout", "eager") else slow(x) for x in ALONE])
def test_one_rank_gives_the_same_results_from_fewer_tokens(folder, name):
    run_here(trimmed, job(folder, "a-trimmed", ALONE[name]))
    run_here(padded, job(folder, "a-padded", ALONE[name], "inductor.mode=none"))
    assert_alike(folder, "a")


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("name", TOGETHER)
def test_each_axis_gives_the_results_of_one_rank_that_runs_all_padding(folder, name):
    keys = TOGETHER[name]
    axes = ("tp.", "cp.", "pp.", "ep.", "fsdp.")
    run_here(padded, job(folder, "a-padded", " ".join(x for x in keys.split() if not x.startswith(axes))))
    jobs = [(trimmed, job(folder, "a-trimmed", keys)), (verified, job(folder, "unused", keys))]
    assert on_ranks(2, in_turn, jobs)[0][1].endswith("The layout computes what one process would.\n")
    assert_alike(folder, "a")


@pytest.mark.slow
def test_a_run_that_is_extended_has_the_bits_of_one_long_run(folder):
    def go(name, steps):
        run_here(train, job(folder, name, ALONE["dropout"], f"train.epochs=9 train.steps={steps}"))

    arranged, call = [], Runner.__call__
    with (
        patch.object(programs, "_price", lambda step: 3000),
        patch.object(Runner, "__call__", lambda *x: arranged.append(x[2]) or call(*x)),
    ):
        go("whole", 7)
        shapes = [{part.shape for part in parts} for parts in arranged[:7]]
        for steps in (1, 4, 7):
            go("parts", steps)
    assert len(shapes[0]) == 1 and len(set.union(*shapes)) > 1
    assert column(folder / "parts") == column(folder / "whole")


@pytest.mark.slow
def test_verify_finds_a_fault_of_a_shorter_program(folder):
    with (
        patch(
            "hyperlaunch.engine.graph.feeds.Feeds._cut", lambda feeds, name, x: x[:, -feeds._batch.seq_len :]
        ),
        pytest.raises(HyperlaunchError, match="The layout differs"),
    ):
        run_here(verify, job(folder, "unused", MIXED))


@pytest.mark.long
def test_the_real_tokens_are_reported_beside_those_with_padding(tmp_path):
    save(tmp_path / "pairs.jsonl", [{"prompt": "abc", "completion": "defgh"}] * 3)
    said = run_here(train, run_of(tmp_path, "run", "data.pack=false train.steps=null train.epochs=1"))
    [row] = rows(tmp_path / "run")
    assert row["real_tokens"] == 3 * 7 and row["tokens_per_s"] * row["step_s"] == pytest.approx(4 * 64)
    assert row["real_tokens_per_s"] == pytest.approx(21 / row["step_s"])
    assert f"  {row['real_tokens_per_s']:,.0f} tokens/s" in said
