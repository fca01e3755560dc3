import io
import json
import sys
from pathlib import Path

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.train.job import train
from tests.train.runs import run_here

SMALL = ["model.dim=32", "model.num_layers=1", "train.global_batch_size=2", "train.micro_batch_size=2"]
SMALL += ["optimizer.lr=0.02", "inductor.mode=none", "launch.device=cpu", "run.dir=run"]


@pytest.fixture
def chat(call, monkeypatch):
    def chat(typed, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        return call("chat", "run", *flags, status=status)

    return chat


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


def test_a_model_of_plain_text_continues_it(chat, capsys):
    Path("letters.txt").write_text("abcdefg" * 40)
    run_here(train, compose([*SMALL, "train.steps=20", "data.path=letters.txt", "train.seq_len=16"]))
    capsys.readouterr()
    assert chat(b"abc\nfg\n", "--max-new-tokens", "6") == "defgab\nabcdef\n"


@pytest.mark.slow
def test_a_pretrained_model_with_adapters_answers_through_its_template(chat, capsys):
    keys = ["lora.rank=2", "train.steps=1", "train.seq_len=96", "eval.every=0", "data.eval_path=null"]
    run_here(train, compose(["+recipe=smollm2_135m", *keys, "inductor.mode=none", "run.dir=run"]))
    capsys.readouterr()
    answer = chat(b"What is the capital of France?\n", "--max-new-tokens", "40")
    assert "Paris" in answer and "<|" not in answer and len(answer) < 60  # It stops at the end of its turn.
