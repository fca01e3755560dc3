"""Rows of single tokens that train in tables which are otherwise frozen."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.tasks.build import model_of
from tests.models.hub_folders import materialize, save_random
from tests.tiny_families import tiny_config
from tests.train.runs import column
from tests.train.test_added_tokens import prepare
from tests.train.test_export import save_checkpoint
from tests.train.test_fine_tuning import AUTO, hyperlaunch
from tests.train.tuning import assert_same_logits, load_model, save_peft_adapter, tune, tuning_run

pytestmark = pytest.mark.long
LORA = "lora.rank=2"
eager = pytest.mark.usefixtures("eager")


def changed_rows(before, after):
    return (after[: len(before)] != before).any(1).nonzero().flatten().tolist()


def peft_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@eager
@pytest.mark.parametrize(
    ("family", "num_spare"), [("llama3", 0), pytest.param("qwen3", 0, marks=pytest.mark.slow), ("qwen3", 5)]
)
def test_only_the_added_rows_train_and_both_exports_have_them(tmp_path, family, num_spare):
    base, size, keys = prepare(tmp_path, family, num_spare)
    tune(tmp_path, "run", *keys, LORA, "optimizer.weight_decay=0.1")
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    merged, start = load_model(tmp_path / "merged"), materialize(tuning_run(tmp_path, "run", *keys))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert changed_rows(start.get_parameter(name), merged.get_parameter(name)) == [size, size + 1]
    config, batch = peft_config(tmp_path / "adapter"), torch.arange(size - 6, size + 2)[None]
    assert config["modules_to_save"] is None
    assert len(config["trainable_token_indices"]) == (1 if base.config.tie_word_embeddings else 2)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), merged, batch)

    more = "data.add_tokens=['<think>','</think>','<new>']"
    for name, source in (("lora", "adapter"), ("checkpoint", "run")):
        tune(tmp_path, name, keys[0], more, LORA, f"{name}.init_from={tmp_path / source}", "train.steps=0")
        export(tmp_path / name, tmp_path / f"{name}-out", check=False)
        again = load_model(tmp_path / f"{name}-out").lm_head.weight
        torch.testing.assert_close(again[: size + 2], merged.lm_head.weight[: size + 2], rtol=0, atol=1e-6)


@eager
def test_a_resume_is_exact_and_a_run_that_had_no_rows_goes_on_without(tmp_path):
    _, _, keys = prepare(tmp_path, "qwen3")
    tune(tmp_path, "whole", *keys, LORA, "train.steps=4")
    for steps in (2, 4):
        tune(tmp_path, "parts", *keys, LORA, f"train.steps={steps}")
    assert column(tmp_path / "parts") == column(tmp_path / "whole")

    run = tuning_run(tmp_path, "old", *keys, LORA, "train.steps=4")
    model = materialize(run)
    for table in (model.model.embed_tokens, model.lm_head):
        table.lora_rows = table.lora_tokens = None
    save_checkpoint(tmp_path / "old", run, model)
    tune(tmp_path, "old", *keys, LORA, "train.steps=4", "checkpoint.allow_changes=true")
    saved = open_weights(tmp_path / "old")
    assert saved.step == 4 and "lm_head.lora_rows" not in saved
    export(tmp_path / "old", tmp_path / "adapter", adapter=True)


SPOILED = {
    "zero": lambda rows: rows[46].zero_(),
    "decayed": lambda rows: rows[46].mul_(1e-12),
    "the mean, like another": lambda rows: rows[46::200].copy_(rows.mean(0)),
    "next to another": lambda rows: rows[46].copy_(rows[256] * 1.01),
}


def spoil(folder, kind, table="lm_head.weight"):
    """Returns the key of a text that has byte 46, the full stop."""
    weights = load_file(file := folder / "base/model.safetensors")
    SPOILED[kind](weights[table])
    weights[table][1].zero_()  # It is not in the data.
    save_file({name: weight.clone() for name, weight in weights.items()}, file)
    (folder / "a.txt").write_text("The tide turns at noon. " * 10)
    return f"data.path={folder / 'a.txt'}"


@eager
@pytest.mark.parametrize(
    ("kind", "table", "frozen"),
    [
        *((kind, "lm_head.weight", LORA) for kind in SPOILED),
        ("zero", "model.embed_tokens.weight", LORA),
        ("zero", "lm_head.weight", "model.freeze=[lm_head]"),
    ],
)
def test_a_token_that_the_base_never_learned_trains(tmp_path, kind, table, frozen):
    save_random(tmp_path / "base", "llama2")
    assert "has not learned token 46, so" in " ".join(
        tune(tmp_path, "run", spoil(tmp_path, kind, table), frozen).split()
    )
    export(tmp_path / "run", tmp_path / "merged")
    before, after = (load_file(tmp_path / name / "model.safetensors")[table] for name in ("base", "merged"))
    assert changed_rows(before, after) == [46]


@eager
def test_an_adapter_with_rows_that_peft_wrote_is_continued(tmp_path):
    save_random(tmp_path / "base", "llama3")
    theirs = save_peft_adapter(
        tmp_path / "base", tmp_path / "theirs", r=2, target_modules=["q_proj"], trainable_token_indices=[7, 3]
    )
    theirs.save_pretrained(tmp_path / "with-tables", save_embedding_layers=True)
    for name, keys in (("theirs", ["lora.also_train=[lm_head]"]), ("with-tables", [])):
        tune(tmp_path, f"{name}-run", f"lora.init_from={tmp_path / name}", "train.steps=0", *keys)
        export(tmp_path / f"{name}-run", tmp_path / f"{name}-again", adapter=True)
        again = peft.PeftModel.from_pretrained(load_model(tmp_path / "base"), tmp_path / f"{name}-again")
        assert_same_logits(again, theirs, torch.arange(10)[None])


@eager
@pytest.mark.parametrize(
    ("family", "more"),
    [
        pytest.param("gemma4_text", [], marks=pytest.mark.slow),
        ("phi", []),
        ("qwen3", ["lora.targets=[lm_head]"]),
    ],
)
def test_every_table_that_tokens_index_grows(tmp_path, capsys, family, more):
    """Gemma 4 has a second embedding, and Phi's output layer has a bias."""
    _, size, keys = prepare(tmp_path, "llama3")
    config = tiny_config(family)
    config.update({name: size for name in vars(config) if name.startswith("vocab_size")})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    tune(tmp_path, "run", *keys, LORA, *more)
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    merged = load_model(tmp_path / "merged")
    for table in (module for module in merged.modules() if isinstance(module, torch.nn.Embedding)):
        assert len(table.weight) == size + 2 and not torch.equal(*table.weight[size:])
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_same_logits(adapted, merged, torch.arange(size - 6, size + 2)[None])


class Casting(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.to(x.dtype).T


def with_own_head(size):
    return torch.nn.Sequential(torch.nn.Embedding(size, 8), torch.nn.Linear(8, 8), Casting(8, size))


def test_a_frozen_table_that_reads_its_own_weight_is_refused(tmp_path):
    _, size, keys = prepare(tmp_path, "llama3")
    keys += (f"model._target_={__name__}.with_own_head", f"+model.args.size={size}", LORA)
    keys += (f"data.tokenizer={tmp_path / 'base'}",)
    with pytest.raises(InputError, match=r"cannot train in the frozen 2, .* name it in lora\.also_train"):
        model_of(Job(compose(keys)))
    assert model_of(Job(compose([*keys, "lora.also_train=['2']"]))).trained_tokens == (size, size + 1)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "num_added", "layout"),
    [
        ("llama3", 2, "tp.size=2 loss.chunk_mb=0.001"),
        pytest.param("llama3", 2, "pp.stages=2", marks=pytest.mark.slow),
        pytest.param("qwen3", 2, "cp.size=2", marks=pytest.mark.slow),
        pytest.param("qwen3", 2, "model.quantize=nf4", marks=pytest.mark.slow),
        pytest.param("qwen3", 2, f"{AUTO} tp.size=2", marks=pytest.mark.slow),
        pytest.param("qwen3", 40, "tp.size=2 loss.chunk_mb=0.001", marks=pytest.mark.slow),
    ],
)
def test_the_rows_have_the_gradients_of_one_process_on_every_layout(tmp_path, family, num_added, layout):
    _, _, (text, _) = prepare(tmp_path, family)
    added = ["<think>", "</think>", *(f"<{number}>" for number in range(num_added - 2))]
    keys = "model.pretrained=base train.seq_len=16 train.global_batch_size=2 inductor.mode=none"
    keys += f" launch.device=cpu launch.nproc_per_node=2 {LORA} {layout}"
    hyperlaunch(tmp_path, "verify", text, f"data.add_tokens={added}", *keys.split())
