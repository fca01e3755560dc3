"""examples/adapter.yaml, from its CSV to PEFT: with a tiny model, and as it stands with SmolLM2."""

import csv
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.export.command import export
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.data.making import write_tokenizer
from tests.models.hub_folders import save_random
from tests.ranks import on_ranks
from tests.train.runs import column, rows, run_here
from tests.train.test_fine_tuning import hyperlaunch
from tests.train.test_frozen_base import train_in_turn
from tests.train.tuning import load_model

RECIPE = Path(__file__).parents[2] / "examples/adapter.yaml"
ON_CPU = ("inductor.mode=none", "launch.device=cpu")
pytestmark = pytest.mark.ranks


@pytest.fixture(params=["tiny", pytest.param("SmolLM2", marks=pytest.mark.slow)])
def base(request, tmp_path):
    if request.param == "SmolLM2":
        return compose([f"+recipe={RECIPE}"]).model.pretrained
    save_random(tmp_path / "base", vocab_size=280, num_hidden_layers=1)
    write_tokenizer(tmp_path / "base", config={"bos_token": "<s>"})
    return str(tmp_path / "base")


def examples(base):
    """The CSV's rows as tokens and labels, by `transformers` alone. An answer and its end are counted."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    with RECIPE.with_name("pirate.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            question = [{"role": "user", "content": row["prompt"]}]
            chat = [*question, {"role": "assistant", "content": row["completion"]}]
            start = len(tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"])
            tokens = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"][:-1]])  # less a newline
            yield tokens, tokens.masked_fill(torch.arange(tokens.shape[1]) < start, -100)


def test_two_commands_give_an_adapter_that_peft_loads(tmp_path, base):
    assert len(RECIPE.read_text().splitlines()) <= 12
    hyperlaunch(tmp_path, f"+recipe={RECIPE}", "run.dir=run", f"model.pretrained={base}", *ON_CPU)
    said = hyperlaunch(tmp_path, "export", "run", "adapter", "--adapter", "--step", "best")
    best = min(rows(tmp_path / "run", "eval"), key=lambda row: row["eval_loss"])
    assert f"adapter of step {best['step']} " in said
    assert best["eval_loss"] < column(tmp_path / "run")[0]

    checkpoint = CheckpointStore(tmp_path / "run").final(best["step"])
    num_bytes = sum(file.stat().st_size for file in checkpoint.iterdir())
    assert num_bytes < 40e6
    export(checkpoint, tmp_path / "merged")
    tokens, _ = next(examples(base))
    with torch.no_grad():
        theirs = peft.PeftModel.from_pretrained(load_model(base), tmp_path / "adapter")(tokens).logits
        error = (theirs - load_model(tmp_path / "merged")(tokens).logits).abs().max().item()
    print(
        f"The checkpoint has {num_bytes:,} bytes, the logits differ by {error:.1e}, and the best is {best}."
    )
    assert error <= 1e-4


@pytest.mark.slow
def test_ten_steps_give_pefts_losses_and_resume_on_another_layout(tmp_path, base):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_model(base), config)
    model.save_pretrained(tmp_path / "start", save_embedding_layers=False)
    samples = list(examples(base))

    def run(name):
        keys = [
            *(f"+recipe={RECIPE}", f"run.dir={tmp_path / name}", f"model.pretrained={base}", *ON_CPU),
            *(f"lora.init_from={tmp_path / 'start'}", "data.pack=false", "data.shuffle=false"),
            *("data.eval_fraction=0", "checkpoint.keep_best=false", "checkpoint.every=7", "train.steps=10"),
            f"train.seq_len={max(tokens.shape[1] for tokens, _ in samples)}",
        ]
        return preflight(Job(compose(keys)), 1)

    run_here(train, run("ours"))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0), []
    for step in range(10):
        batch = samples[2 * step : 2 * step + 2]
        count = sum((labels >= 0).sum() for _, labels in batch)
        loss = sum(model(tokens, labels=labels, num_items_in_batch=count).loss for tokens, labels in batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    del model, optimizer
    ours = column(tmp_path / "ours")
    assert ours == pytest.approx(losses, abs=1e-4)

    # An epoch has 30 steps.
    shutil.copytree(CheckpointStore(tmp_path / "ours").final(7), CheckpointStore(tmp_path / "two").final(7))
    on_ranks(2, train_in_turn, [run("two")])
    resumed = column(tmp_path / "two")
    print(f"Ours: {ours}\nPEFT's: {losses}\nResumed: {resumed}")
    assert resumed == pytest.approx(ours[7:], rel=1e-5)
