"""`eval.prompts`: answers at each evaluation of any run."""

import json

import pytest
import torch
import transformers

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.checks import check_shape
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import write_export
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.pictures.test_families import train_each
from tests.ranks import on_ranks
from tests.train.runs import column, rows, run_here, small_run, token_file
from tests.train.tuning import load_model

PROMPTS = ["eval.prompts=[ab, '[b]c']", "eval.every=2", "generation.max_tokens=5"]


def bytes_run(folder, name, *keys):
    (folder / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    text = [f"data.path={folder / 'text.txt'}", "model.vocab_size=256", "train.seq_len=32", "train.steps=3"]
    return small_run(folder, name, *text, *keys)


def greedy(run_dir, text, count):
    write_export(run_dir, run_dir / "export", check=False)
    ids = torch.tensor([list(text.encode())])
    config = transformers.GenerationConfig(max_new_tokens=count, do_sample=False)
    answer = load_model(run_dir / "export").generate(ids, config)[0, ids.shape[1] :]
    return bytes(answer.tolist()).decode(errors="replace")


@pytest.mark.long
def test_a_run_without_held_out_data_answers_and_keeps_its_losses(tmp_path):
    keys = ["lora.rank=2", "lora.dropout=0.3", "engine=eager"]
    run_here(train, bytes_run(tmp_path, "plain", *keys))
    run = bytes_run(tmp_path, "run", *keys, *PROMPTS)
    shown = run_here(train, run)
    assert column(tmp_path / "run") == column(tmp_path / "plain")
    answers = rows(tmp_path / "run", "answers")
    assert [(x["step"], x["prompt"]) for x in answers] == [(2, "ab"), (2, "[b]c"), (3, "ab"), (3, "[b]c")]
    assert "Answers to eval.prompts at step 2:" in shown and "prompt: [b]c" in shown

    # The run was killed between its last checkpoint and the answers.
    (tmp_path / "run/answers.jsonl").write_text("".join(json.dumps(x) + "\n" for x in answers[:2]))
    run_here(train, run)
    assert rows(tmp_path / "run", "answers") == answers
    assert "has reached" in run_here(train, run)


@pytest.mark.slow
@pytest.mark.parametrize("is_chat", [False, True])
def test_the_answers_are_those_of_the_export(tmp_path, is_chat):
    keys = [*PROMPTS, "generation.temperature=0", "train.ema_decay=0.7", "optimizer.lr=0.05"]
    if is_chat:
        messages = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "yes"}]
        (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 12)
        keys.append(f"data.path={tmp_path / 'chats.jsonl'}")
    run = bytes_run(tmp_path, "run", *keys, "data.eval_fraction=0.2")
    run_here(train, run)
    expected = greedy(tmp_path / "run", "user: ab\n\nassistant: " if is_chat else "ab", 5)
    assert rows(tmp_path / "run", "answers")[-2]["completion"] == expected
    assert "Answers to eval.prompts at step 3:" in run_here(evaluate_run, run)


@pytest.mark.slow
@pytest.mark.ranks
def test_two_ranks_give_the_answers_of_one(tmp_path):
    run_here(train, bytes_run(tmp_path, "one", *PROMPTS))
    on_ranks(2, train_each, [bytes_run(tmp_path, "two", *PROMPTS)])
    assert rows(tmp_path / "two", "answers") == rows(tmp_path / "one", "answers")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["eval.prompts=[" + "a" * 32 + "]"], "a prompt of 32 tokens, which leaves its answer no room"),
        (["eval.prompts=[a, '']"], "eval.prompts has an empty text"),
        (["eval.prompts=[a]", "objective=reward"], "whose model writes no text"),
        (["eval.as_chat=true"], "eval.as_chat has no effect"),
        (["eval.prompts=[a]", "eval.patience=2", "eval.every=1"], "eval.patience=2 needs data.eval_path"),
        (
            ["generation.temperature=0"],
            "generation.temperature has no effect with a run that samples nothing",
        ),
    ],
)
def test_refusals(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        check_shape(run := bytes_run(tmp_path, "run", *keys))
        preflight(Job(run), 1)


def test_tokens_without_a_tokenizer_are_refused(tmp_path):
    run = small_run(tmp_path, "run", "eval.prompts=[a]", f"data.path={token_file(tmp_path / 'a.npy', 20)}")
    with pytest.raises(InputError, match="the run has tokens with no tokenizer"):
        preflight(Job(run), 1)
