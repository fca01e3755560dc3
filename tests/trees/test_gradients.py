"""A step on seeded random trees is that on their separate samples in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.config.job import Job
from hyperlaunch.export.command import write_export
from hyperlaunch.objectives.documents import in_round, parts_of, rounds_of
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.data.making import documents, load, write_tokenizer
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.objectives.test_dpo import logprob
from tests.pairwise import in_two_groups, slow
from tests.pictures.reference import assert_same_updates
from tests.published import load_as_named, save_published
from tests.ranks import on_ranks
from tests.train.runs import column, run_here
from tests.train.test_layouts import in_turn
from tests.trees.forests import DROPS_REASONING, random_samples, reasoning_chats, step_alone, tree_run

DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "rope_theta": 100.0}
MODELS = {
    "plain": ("Qwen3", {}),
    "windows and sinks": ("gpt-oss", {}),
    "chunks": ("Llama 4 Scout", {}),
    "shared keys": ("Gemma 4 E2B", {}),
    "latent attention": ("DeepSeek-V3", {}),
    "longrope": ("Phi-4-mini", {"original_max_position_embeddings": 64, "initializer_range": 0.2}),
    "dynamic rope": ("Llama 3", {"max_position_embeddings": 80, "initializer_range": 0.2, **DYNAMIC}),
    "delta rule": ("Qwen3.5", {}),
    "mamba": ("Falcon-H1", {}),
    "convolutions": ("LFM2", {}),
}
SOFT_CAPS = {"head_dim": 8, "sliding_window": 24, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 1}
AXES = {
    "fsdp": "fsdp.reshard_after_forward=true train.micro_batch_size=2",
    "tp": "tp.size=2",
    "pp": "pp.stages=2",
    "ring": "cp.size=2 cp.mode=ring",
    "all_gather": "cp.size=2 cp.mode=all_gather train.micro_batch_size=2",
    "all_to_all": "cp.size=2 cp.mode=all_to_all recompute.policy=full",
    "eager": "engine=eager",
}


def save_model(folder, kind):
    if kind == "soft caps":
        save_random(folder, "gemma2", **SOFT_CAPS)
        return type(model := load_as_named(folder)).from_pretrained(
            folder, config=model.config, attn_implementation="eager"
        )
    name, fields = MODELS[kind]
    save_published(name, folder, **fields)
    return load_as_named(folder)


def assert_as_alone(model, records, *run_dirs):
    loss, trained = step_alone(model, records)
    for folder in run_dirs:
        assert column(folder) == [pytest.approx(loss, rel=1e-5)], folder.name
        write_export(folder, folder / "export", check=False, dtype="fp32")
        found = load_as_named(folder / "export").state_dict()
        assert_same_updates(found, trained.state_dict(), model.state_dict())


@pytest.mark.long
@pytest.mark.parametrize(
    ("seed", "kind"), [(0, "soft caps"), *(slow(seed, kind) for seed, kind in enumerate(MODELS, 1))]
)
def test_one_process(tmp_path, seed, kind):
    model, records = save_model(tmp_path / "base", kind), random_samples(seed, 14)
    assert "\nTrees " in run_here(train, tree_run(tmp_path, "run", records, "engine=graph"))
    assert_as_alone(model, records, tmp_path / "run")


@pytest.mark.slow
def test_compiled_regions(tmp_path):
    model, records = save_random(tmp_path / "base", "mistral", sliding_window=24), random_samples(10, 14)
    assert "\nTrees " in run_here(train, tree_run(tmp_path, "run", records, "inductor.mode=regional"))
    assert_as_alone(model, records, tmp_path / "run")


@pytest.mark.slow
def test_the_turns_of_chats_in_long_rows(tmp_path):
    model = save_random(tmp_path / "base", "qwen3", vocab_size=300)
    tokenizer, chats = (
        write_tokenizer(tmp_path / "words", template=DROPS_REASONING),
        reasoning_chats(0, 5, 10),
    )
    keys = f"data.tokenizer={tokenizer} train.seq_len=768 train.global_batch_size=4 train.micro_batch_size=2"
    assert "\nTrees " in run_here(train, tree_run(tmp_path, "run", chats, keys))
    apart = load(tmp_path / "samples.jsonl", tokenizer=tokenizer, seq_len=768, share_prefixes=False).train
    records = [{"input_ids": [*ids, 0], "labels": [-100, *labels]} for ids, labels in documents(apart)]
    assert len(records) == 50
    assert_as_alone(model, records, tmp_path / "run")


@pytest.mark.ranks
@pytest.mark.parametrize("axes", in_two_groups(AXES, "ring"))
def test_each_axis(tmp_path, axes):
    assert_on_axes(tmp_path, "soft caps", {axis: AXES[axis] for axis in axes})


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "axes"),
    [
        ("delta rule", {"cp": "cp.size=2", "tp": "tp.size=2", "pp": "pp.stages=2"}),
        ("windows and sinks", {"cp": "cp.size=2", "ep": "ep.size=2"}),
    ],
)
def test_recurrent_layers_and_experts_on_their_axes(tmp_path, kind, axes):
    assert_on_axes(tmp_path, kind, axes)


def assert_on_axes(folder, kind, axes):
    model, records = save_model(folder / "base", kind), random_samples(20, 14)
    jobs = [(train, tree_run(folder, axis, records, keys)) for axis, keys in axes.items()]
    assert all("\nTrees " in said for said in on_ranks(2, in_turn, jobs)[0])
    assert_as_alone(model, records, *(folder / axis for axis in axes))


@pytest.mark.slow
@pytest.mark.ranks
def test_eager_ranks_whose_trees_take_different_numbers_of_rounds(tmp_path):
    model, prompt = save_model(tmp_path / "base", "soft caps"), list(range(3, 103))
    records = [
        {"input_ids": [*prompt, x, x + 1], "labels": [-100] * 100 + [x, x + 1]} for x in range(110, 130)
    ]
    records += random_samples(40, 3)
    keys = {"kept": "engine=eager", "freed": "engine=eager fsdp.reshard_after_forward=true"}
    on_ranks(
        2,
        in_turn,
        [(train, tree_run(tmp_path, x, records, keys[x], "train.global_batch_size=4")) for x in keys],
    )
    assert_as_alone(model, records, tmp_path / "kept", tmp_path / "freed")


def test_a_round_of_the_eager_engine_holds_about_two_rows_of_tokens():
    positions = torch.tensor([[*range(40), *[38, 39] * 10, *range(4)]])
    batch = {"tokens": positions, "positions": positions, "is_sample": torch.tensor([True])}
    batch |= {"labels": positions.where(positions >= 38, -100), "subtree_ends": positions}
    rounds = rounds_of(batch)
    parts = [list(parts_of(in_round(batch, rounds == number))) for number in range(rounds.max() + 1)]
    assert [[part["tokens"].shape[1] for part in each] for each in parts] == [
        [40] * 4,
        [40] * 3,
        [40] * 3,
        [40],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_distillation(tmp_path, engine):
    student, records = save_random(tmp_path / "base", "qwen3"), random_samples(30, 14)
    teacher = save_random(tmp_path / "teacher", "mistral", sliding_window=24)
    keys = f"objective=distill objective.teacher={tmp_path / 'teacher'} engine={engine}"
    run = tree_run(tmp_path, "run", records, keys)
    assert "\nTrees " in run_here(train, run)
    divergences = []
    for record in records:
        ids, is_counted = torch.tensor([record["input_ids"][:-1]]), torch.tensor(record["labels"][1:]) >= 0
        ours, theirs = (each(ids).logits[0, is_counted].log_softmax(-1) for each in (student, teacher))
        divergences.append(F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1))
    assert column(tmp_path / "run") == [pytest.approx(torch.cat(divergences).mean().item(), rel=1e-5)]
    assert run_here(verify, run).endswith("The layout computes what one process would.\n")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_pairs_that_share_a_system_prompt(tmp_path, engine):
    model, system = save_random(tmp_path / "base", "qwen3"), "One system prompt for all of the pairs. "
    pairs = [pair | {"prompt": system + pair["prompt"]} for pair in random_pairs(12)]
    save(tmp_path / "pairs.jsonl", pairs)
    keys = f"model.pretrained={tmp_path / 'base'} objective=dpo objective.loss=simpo objective.beta=1"
    run = run_of(tmp_path, "run", keys, f"engine={engine} train.seq_len=160 train.epochs=1")
    said = run_here(train, preflight(Job(run), 1))
    assert "Trees" in said
    means = [[torch.div(*logprob(model, pair, x)) for x in ("chosen", "rejected")] for pair in pairs]
    losses = [-F.logsigmoid(chosen - rejected - 0.5).item() for chosen, rejected in means]
    assert column(tmp_path / "run") == [pytest.approx(sum(losses) / 12, rel=1e-5)]
