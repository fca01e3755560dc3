"""Labelled texts and pairs, as files spell them, become the tokens and labels of `transformers`."""

import csv
import io
from itertools import pairwise

import datasets
import numpy as np
import pytest
import transformers
from rich.console import Console

from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import load_run, save_run
from hyperlaunch.data.scored.labels import MOST_FOUND
from hyperlaunch.data.show import show
from hyperlaunch.errors import InputError
from hyperlaunch.tasks.build import build_task
from tests.data.making import chat, write_records
from tests.heads.bases import POSITIONS, run_of, save_base, save_tokenizer
from tests.hub_server import NAME, serving_hub
from tests.models.hub_folders import edit_config


def settled(folder, *keys):
    job = Job(run_of(folder, "run", "objective=classify data.shuffle=false", *keys))
    job = build_task(job.task).settled(job)
    base = folder / "base" if (folder / "base").exists() else None
    return job, build_task(job.task).load_data(job.data, base, None)


def texts_in(data):
    """Each text's own tokens, their types, and its label."""
    found = []
    for index in range(len(data.train)):
        row = {name: x[0] for name, x in data.train.arrays([index]).items()}
        for a, b in pairwise([0, *np.flatnonzero(np.diff(row["positions"]) != 1) + 1, len(row["tokens"])]):
            if (label := row["labels"][a:b].max()) >= 0:
                found.append((row["tokens"][a:b].tolist(), row["token_types"][a:b].tolist(), label))
    return found


def read(folder, *keys):
    """The classes, and each text's, for a run on bytes."""
    job, data = settled(folder, *keys)
    names = job.recipe.objective.labels
    return names, {bytes(tokens).decode(): names[label] for tokens, _, label in texts_in(data)}


def write_labels(folder, labels):
    return write_records(
        folder / "data.jsonl", [{"text": "abcde"[at], "label": x} for at, x in enumerate(labels)]
    )


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("labels", "keys", "names", "found"),
    [
        ([1, 0, 3], "", "0 1 2 3", "1 0 3"),
        ([5, 1, 10], "", "1 5 10", "5 1 10"),
        ([1, -1], "", "-1 1", "1 -1"),
        ([1.0, 0.0, "1", "1.00E+00"], "", "0 1", "1 0 1 1"),
        ([True, False, "TRUE"], "", "false true", "true false true"),
        (["spam", " ham "], "", "ham spam", "spam ham"),
        ([1, 0, "Good", True], "objective.labels=[bad,good]", "bad good", "good bad good good"),
        ([2, 1], "objective.labels=[2,1,0]", "2 1 0", "2 1"),
    ],
)
def test_labels_are_numbers_names_or_booleans(tmp_path, ending, labels, keys, names, found):
    write_labels(tmp_path, labels)
    with (tmp_path / "data.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Text", "Label"), *zip("abcde", labels, strict=False)])
    expected = tuple(names.split()), dict(zip("abcde", found.split(), strict=False))
    assert read(tmp_path, f"data.path={tmp_path}/data.{ending}", keys) == expected


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        ([0, None], "", "data.jsonl:2: the field label is empty"),
        ([0, 1, 2.5], "", r'data.jsonl:3: the label "2.5" is no whole number'),
        ([0, [0, 1]], "", "data.jsonl:2: label is .* a record has one class"),
        ([0, "good"], "", r'data.jsonl:2: the label "good" is a name, and \S+:1 has a number'),
        (["Good", "bad", "good"], "", 'data.jsonl:3: .* differs only in case from "Good"'),
        (["good", "bad", "#N/A"], "", "data.jsonl:3: .* stand for a missing one"),
        (["good", "good"], "", 'only the label "good"'),
        (["bad", "godo"], "objective.labels=[bad,good]", "data.jsonl:2: .* Did you mean good?"),
        ([1, 0], "objective.labels=[1,2]", 'data.jsonl:2: the label "0" is none of the classes 1, 2'),
        ([0, 1], "data.fields.label=stars", "data.jsonl:1: the record has no field stars"),
        ([0, 1], "data.fields.text_pair=more", "data.jsonl:1: the record has no field more"),
    ],
)
def test_a_bad_label_is_refused_with_its_line(tmp_path, labels, keys, message):
    write_labels(tmp_path, labels)
    with pytest.raises(InputError, match=message):
        settled(tmp_path, keys)


@pytest.mark.long
def test_a_stored_run_opens_with_the_most_classes_and_more_are_refused(tmp_path):
    records = [{"text": "a", "label": f"class {number}"} for number in range(MOST_FOUND + 1)]
    write_records(tmp_path / "data.jsonl", records[1:])
    save_run(settled(tmp_path)[0].recipe, tmp_path / "config.yaml")
    assert len(load_run(tmp_path, ["eval.max_samples=1"]).objective.labels) == MOST_FOUND
    write_records(tmp_path / "data.jsonl", records)
    with pytest.raises(InputError, match="the most classes that a run takes"):
        settled(tmp_path)


@pytest.mark.parametrize("place", ["parquet", "saved", pytest.param("hub", marks=pytest.mark.slow)])
def test_a_class_label_gives_the_names_and_their_order(tmp_path, monkeypatch, place):
    """Names that are numerals must not be taken for the numbers that stand for them."""
    features = datasets.Features(
        sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["2", "1", "x"])
    )
    table = datasets.Dataset.from_dict({"sentence": list("abc"), "label": [1, 0, -1]}, features)
    table.to_parquet(tmp_path / "parquet" / "train.parquet")
    table.save_to_disk(tmp_path / "saved")
    with serving_hub(tmp_path / "home", monkeypatch) as hub:
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        hub.push(tmp_path / "parquet")
        path = f"data.path={NAME if place == 'hub' else tmp_path / place}"
        assert read(tmp_path, path) == (("2", "1", "x"), {"a": "1", "b": "2"})
        assert "ClassLabel is -1" in settled(tmp_path, path)[1].notes[0]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["good", "bad"], ("GOOD", "BAD")),
        ([0, 1], ("GOOD", "BAD")),
        (["y", "x"], ("x", "y")),
        ([0, 2], tuple("012")),
    ],
)
def test_a_pretrained_head_keeps_the_order_of_the_classes_that_it_knows(tmp_path, labels, names):
    config = transformers.LlamaConfig(vocab_size=256, id2label={0: "GOOD", 1: "BAD"})
    config.save_pretrained(tmp_path / "base")
    edit_config(tmp_path / "base", architectures=["LlamaForSequenceClassification"])
    write_labels(tmp_path, labels)
    assert read(tmp_path)[0] == names


@pytest.mark.long
@pytest.mark.parametrize("seq_len", [16, 17, 64])
def test_texts_are_framed_typed_and_cut_as_the_tokenizer_does(tmp_path, seq_len):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_base(tmp_path / "base", "bert"))
    texts = [("a " * first, "b " * second) for first in (1, 7, 30, 60) for second in (0, 3, 7, 30)]
    texts.append(("a [SEP] b", ""))
    records = [{"premise": a, "hypothesis": b, "labels": at} for at, (a, b) in enumerate(texts)]
    write_records(tmp_path / "data.jsonl", records)
    _, data = settled(tmp_path, f"train.seq_len={seq_len}")
    expected = [
        tokenizer(a, b or None, truncation=True, max_length=min(seq_len, POSITIONS)) for a, b in texts
    ]
    found = sorted(texts_in(data), key=lambda text: text[2])
    assert [text[:2] for text in found] == [(x.input_ids, x.token_type_ids) for x in expected]
    assert len(data.notes) == 1 and "cut short at" in data.notes[0]


def test_a_chat_is_read_whole_whoever_speaks_last(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", bos=True)
    chats = [chat("the cat"), chat("a", "b"), chat("a", "b", "c")]
    write_records(tmp_path / "data.jsonl", [x | {"label": at} for at, x in enumerate(chats)])
    _, data = settled(tmp_path, f"data.tokenizer={tmp_path / 'tokenizer'} data.pack=false")
    expected = [tokenizer.apply_chat_template(x["messages"], return_dict=False) for x in chats]
    assert [tokens for tokens, _, _ in texts_in(data)] == expected


def test_a_file_that_is_sorted_by_class_gives_sequences_of_all_classes(tmp_path):
    write_records(tmp_path / "data.jsonl", [{"text": f"{at:04}", "label": at // 160} for at in range(320)])
    _, data = settled(tmp_path, "data.shuffle=true data.eval_fraction=0.1")
    labels = data.train.arrays(range(len(data.train)))["labels"]
    assert all({0, 1} <= set(row) for row in labels.tolist())
    assert len({tuple(tokens) for tokens, _, _ in texts_in(data)}) == 288


def test_a_reward_model_needs_no_prompt_and_data_show_says_where_it_scores(tmp_path):
    records = [{"chosen": "yes", "rejected": "no"}, {"prompt": "ab", "chosen": " c", "rejected": " de"}]
    write_records(tmp_path / "data.jsonl", records)
    job, data = settled(tmp_path, "objective=reward")
    show(job.data, data, None, 1, Console(file=(out := io.StringIO())), build_task(job.task).name_document)
    assert out.getvalue().endswith(
        "--- pair 1, chosen, scored at position 2\nyes\n--- pair 1, rejected, scored at position 1\nno\n"
        "--- pair 2, chosen, scored at position 3\nab c\n"
        "--- pair 2, rejected, a branch from position 3, scored at position 4\nde\n"
    )
    write_records(tmp_path / "data.jsonl", [{"question": "Why?", "chosen": "yes", "rejected": "no"}])
    with pytest.raises(InputError, match=r"data\.fields\.prompt=NAME"):
        settled(tmp_path, "objective=reward")
