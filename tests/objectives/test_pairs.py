"""However a file spells a pair, its prompt stands once, and what is dropped is reported."""

import csv
import json

import numpy as np
import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.tasks.build import build_task
from tests.objectives.pair_files import run_of, save

QUESTION, YES, NO = (
    {"role": role, "content": text}
    for role, text in [("user", "Hi?"), *[("assistant", x) for x in ("Yes", "No")]]
)
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
"{% if add_generation_prompt %}a:{% endif %}"
PAIR = {"prompt": "Is it?", "chosen": " yes", "rejected": " no"}


def load(folder, records, keys=""):
    if records is not None:
        save(folder / "pairs.jsonl", records)
    (folder / "chat.jinja").write_text(TEMPLATE)
    job = Job(run_of(folder, "run", "objective=dpo data.shuffle=false", keys))
    return build_task(job.task).load_data(job.data, None, None)


def spelled(data):
    """The first row's prompt, and each answer's labels."""
    row = {name: x[0] for name, x in data.train.arrays(range(1)).items()}
    prompt = row["tokens"][: (row["labels"] >= 0).argmax() + 1]
    answers = [labels[labels >= 0] for labels in np.split(row["labels"], row["ends"][0])[:2]]
    return [bytes(x.tolist()).decode() for x in (prompt, *answers)]


def test_the_prompt_stands_once_and_pairs_are_packed(tmp_path):
    row = load(tmp_path, [PAIR, PAIR]).train.arrays(range(1))
    assert bytes(row["tokens"][0, :24].tolist()) == b"Is it? ye? n" * 2
    assert row["positions"][0, :13].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 8, 5, 6, 7, 0]
    assert row["ends"][0, :3].tolist() == [[9, 12], [21, 24], [64, 64]]
    assert (row["pairs"].sum(), row["num_chosen_tokens"].tolist()) == (2, [8])


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        (PAIR, ""),
        ({"chosen": "Is it? yes", "rejected": "Is it? no"}, ""),
        ({"prompt": "Is it?", "chosen": "Is it? yes", "rejected": "Is it? no"}, ""),
        (
            {"q": "Is it?", "a": " yes", "b": " no"},
            "data.fields.prompt=q data.fields.chosen=a data.fields.rejected=b",
        ),
    ],
)
def test_pairs_of_text(tmp_path, record, keys):
    assert spelled(load(tmp_path, [record], keys)) == ["Is it?", " yes", " no"]


def test_an_implicit_prompt_needs_no_spaces(tmp_path):
    row = load(tmp_path, [{"chosen": "你好吗很好", "rejected": "你好吗不好"}]).train.arrays(range(1))
    assert row["num_chosen_tokens"].tolist() == [len("很好".encode())]


def test_an_implicit_prompt_ends_between_words(tmp_path):
    assert spelled(load(tmp_path, [{"chosen": "It is new", "rejected": "It is not"}])) == [
        "It is",
        " new",
        " not",
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [QUESTION], "chosen": [YES], "rejected": [NO]},
        {"prompt": [QUESTION], "chosen": "Yes", "rejected": "No"},
        {"prompt": "Hi?", "chosen": YES, "rejected": NO},
        {"chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
        {"prompt": "Hi?\n", "chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
        {"prompt": [QUESTION], "chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
        *(
            {"prompt": prompt, "chosen": [QUESTION, YES], "rejected": [QUESTION, NO]}
            for prompt in ("Hi", "A greeting", [QUESTION | {"content": "Hi"}], [QUESTION | {"id": 7}])
        ),
    ],
)
@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_pairs_of_messages(tmp_path, record, ending):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        cells = [x if isinstance(x, str) else json.dumps(x) for x in record.values()]
        csv.writer(file).writerows([record, cells])
    keys = f"data.path={tmp_path / f'pairs.{ending}'} data.chat_template={tmp_path / 'chat.jinja'}"
    assert spelled(load(tmp_path, [record], keys)) == ["u:Hi?;a:", "Yes;", "No;"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rejected": " "}, "one of its answers is empty"),
        ({"chosen": None}, "one of its answers is empty"),
        ({"rejected": " yes"}, "its two answers are equal"),
        ({"rejected": "x" * 60}, "train.seq_len=69 holds them all"),
    ],
)
def test_a_pair_that_teaches_nothing_or_does_not_fit_is_dropped_with_its_line(tmp_path, change, words):
    data = load(tmp_path, [PAIR, PAIR | change, PAIR])
    assert [note for note in data.notes if "pairs.jsonl:2" in note and words in note]
    assert data.train.arrays(range(1))["pairs"].sum() == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "Hi"}, "needs the field chosen"),
        ({"prompt": "a", "chosen": "b", "Rejected": "c"}, "Did you mean Rejected"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, "It has question.* data.fields.prompt=NAME"),
        ({"prompt": "a", "chosen": 0.5, "rejected": "c"}, "chosen is 0.5, which is not text"),
    ],
)
def test_a_record_that_is_no_pair_is_refused(tmp_path, record, message):
    with pytest.raises(InputError, match=f"pairs.jsonl:2: .*{message}"):
        load(tmp_path, [PAIR, record])


def test_a_prompt_that_stands_among_the_shared_messages_is_not_doubled(tmp_path):
    start = [{"role": "system", "content": "Be"}, QUESTION]
    record = {"prompt": [QUESTION], "chosen": [*start, YES], "rejected": [*start, NO]}
    data = load(tmp_path, [record], f"data.chat_template={tmp_path / 'chat.jinja'}")
    assert spelled(data) == ["s:Be;u:Hi?;a:", "Yes;", "No;"]
