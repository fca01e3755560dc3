import io
import json
import sys
from pathlib import Path

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.train.trainer import train
from tests.train.runs import run_here

SMALL = ["model.dim=32", "model.num_layers=1", "train.global_batch_size=2", "train.micro_batch_size=2"]
SMALL += ["optimizer.lr=0.02", "inductor.mode=none", "launch.device=cpu", "run.dir=run"]


@pytest.fixture
def chat(call, monkeypatch):
    def chat(typed, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        return call("chat", "run", *flags, status=status)

    return chat


@pytest.mark.long
def test_a_model_gives_the_answers_that_it_has_learnt(chat, capsys):
    talks = [
        [("user", "hi"), ("assistant", "ahoy"), ("user", "who"), ("assistant", "Zed")],
        [("system", "Q"), ("user", "hi"), ("assistant", "quack")],
    ]
    records = [{"messages": [{"role": role, "content": text} for role, text in talk]} for talk in talks]
    Path("chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    keys = [*SMALL, "data.path=chats.jsonl", "data.pack=false", "train.seq_len=64"]
    for steps in (2, 60):
        run_here(train, compose([*keys, f"train.steps={steps}"]))
    capsys.readouterr()

    assert chat(b"\xef\xbb\xbfhi\r\n\r\nwho").split() == ["ahoy", "Zed"]
    assert chat(b"hi\n", "--system", "Q").split() == ["quack"]
    assert "ahoy" not in chat(b"hi\n", "--step", "2", "--max-new-tokens", "6")
    assert "no checkpoint of that step" in chat(b"hi\n", "--step", "3", status=2)
    assert "not UTF-8" in chat(b"caf\xe9\n", status=2)
    assert "--system has no effect" in chat(b"hi\n", "--raw", "--system", "Q", status=2)


@pytest.mark.long
def test_a_model_of_plain_text_continues_it(chat, capsys):
    Path("letters.txt").write_text("abcdefg" * 40)
    run_here(train, compose([*SMALL, "train.steps=20", "data.path=letters.txt", "train.seq_len=16"]))
    capsys.readouterr()
    assert chat(b"abc\nfg\n", "--max-new-tokens", "6") == "defgab\nabcdef\n"


@pytest.mark.slow
def test_from_a_recipe_of_axolotl_to_an_answer(chat, call, capsys):
    record = {"instruction": "Name a colour.", "input": "", "output": "Blue."}
    Path("tasks.jsonl").write_text((json.dumps(record) + "\n") * 4)
    Path("ax.yml").write_text(
        "base_model: HuggingFaceTB/SmolLM2-135M-Instruct\n"
        "datasets: [{path: tasks.jsonl, ds_type: json, split: train, type: alpaca}]\n"
        "val_set_size: 0.5\nsequence_len: 48\nmicro_batch_size: 2\ntorch_compile: false\n"
        "adapter: lora\nlora_r: 2\nlora_target_modules: [q_proj]\n"
        "learning_rate: 1e-4\nweight_decay: 0.1\noutput_dir: run\n"
    )
    assert "Not carried over" not in call("init", "--from", "ax.yml", "mine.yaml")
    assert "eval loss" in run_here(train, compose(["+recipe=mine.yaml", "launch.device=cpu"]))
    capsys.readouterr()
    answer = chat(b"What is the capital of France?\n", "--max-new-tokens", "40")
    assert "Paris" in answer and "<|" not in answer and len(answer) < 60  # It stops at the end of its turn.
