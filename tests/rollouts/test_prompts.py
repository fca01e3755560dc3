import csv
import io
import json
import re

import pytest
from rich.console import Console

from hyperlaunch.data.show import show
from hyperlaunch.errors import InputError
from tests.data.making import chat, library_ids, write_records, write_tokenizer
from tests.data.templates import CALLS, NO_SYSTEM
from tests.rollouts.making import load, make_job

DISTILL = {"kind": "distill", "teacher": "teacher", "on_policy": True}


def prompts_of(samples):
    return [samples.prompt(number) for number in samples.row_numbers(range(len(samples)))]


def read(tmp_path, records, **keys):
    data = load(make_job(write_records(tmp_path / "p.jsonl", records), objective=DISTILL, **keys))
    return prompts_of(data.train), data


def numbered(count):
    return [{"prompt": f"{n}+1=", "answer": n + 1} for n in range(count)]


def test_a_text_on_bytes_keeps_its_columns_and_its_line(tmp_path):
    prompts, _ = read(tmp_path, [{"prompt": "é?", "answer": [1, {"a": None}]}, {"prompt": "b", "level": 2}])
    assert [(bytes(x.ids).decode(), x.content, x.columns) for x in prompts] == [
        ("é?", "é?", {"answer": [1, {"a": None}]}),
        ("b", "b", {"level": 2}),
    ]
    assert prompts[1].place.endswith("p.jsonl:2")


def test_a_text_gets_the_opening_token_and_no_end_token(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", bos=True)
    (prompt,), data = read(tmp_path, [{"prompt": "the cat"}], tokenizer=folder)
    assert prompt.ids == library_ids(folder, "<s>the cat")
    assert "data.fields.as_chat=true" in data.notes[0]


@pytest.mark.parametrize(
    ("record", "fields", "columns"),
    [
        ({"prompt": chat("cat?")["messages"]}, {}, {}),
        (chat("cat?"), {}, {}),
        (chat("cat?", "yes"), {}, {"answer": "yes"}),
        (chat("cat?", "yes") | {"answer": "no"}, {}, {"answer": "no"}),
        (
            {"q": "cat?", "a": 3},
            {"prompt": ("q",), "completion": ("a",), "as_chat": True},
            {"a": 3, "answer": 3},
        ),
        ({"c": [{"from": "human", "v": "cat?"}]}, {"messages": ("c",), "role": "from", "content": "v"}, {}),
    ],
)
def test_a_chat_ends_in_the_generation_prompt(tmp_path, tokenizer, record, fields, columns):
    (prompt,), _ = read(tmp_path, [record], tokenizer=tokenizer, fields=fields)
    assert prompt.ids == library_ids(tokenizer, "<start>user\ncat?<end>\n<start>assistant\n")
    assert (prompt.content, prompt.columns) == (chat("cat?")["messages"], columns)


def test_tools_reach_the_template(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", template=CALLS)
    (prompt,), _ = read(tmp_path, [{"prompt": "cat?", "tools": [{"name": "tide"}]}], tokenizer=folder)
    assert prompt.variables == {"tools": [{"name": "tide"}]}
    assert len(prompt.ids) > len(library_ids(folder, "<start>user\ncat?<end>\n<start>assistant\ntide"))


def test_what_the_template_would_lose_is_refused(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", template=NO_SYSTEM)
    with pytest.raises(InputError, match=r"p.jsonl:1: the chat template leaves out the system prompt"):
        read(tmp_path, [chat("cat?") | {"system": "Be brief."}], tokenizer=folder)


def test_long_and_empty_prompts_are_dropped_and_reported(tmp_path):
    records = [{"prompt": "a" * 16}, {"prompt": ""}, {"prompt": "a" * 17}, {"prompt": "a" * 30}]
    prompts, data = read(tmp_path, records, seq_len=32)
    assert [len(x.ids) for x in prompts] == [16]
    assert re.search(r"p.jsonl:2: a prompt is dropped, as it is empty", data.notes[0])
    assert re.search(r"2 of 3 prompts dropped.*p.jsonl:3. train.seq_len=46 holds them all", data.notes[1])


def test_held_out_prompts_are_not_trained_on_and_the_seed_orders_the_rest(tmp_path):
    prompts, data = read(tmp_path, numbered(20), eval_fraction=0.25, shuffle=True)
    trained, held_out = ([x.columns["answer"] for x in each] for each in (prompts, prompts_of(data.eval)))
    assert len(held_out) == 5
    assert sorted(trained + held_out) == list(range(1, 21))
    assert trained != sorted(trained)
    assert all(x.content == f"{x.columns['answer'] - 1}+1=" for x in prompts)


def test_the_fingerprint_follows_the_columns_and_not_the_format(tmp_path):
    import pyarrow.parquet

    records = [{"prompt": f"{n}+1=", "solution": str(n + 1)} for n in range(5)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "p.parquet")
    with (tmp_path / "p.csv").open("w", newline="") as file:
        csv.writer(file).writerows([records[0].keys(), *(each.values() for each in records)])
    expected = read(tmp_path, records)[1].fingerprint
    for name in ("p.parquet", "p.csv"):
        assert load(make_job(tmp_path / name, objective=DISTILL)).fingerprint == expected
    assert read(tmp_path, [*records[:4], records[4] | {"solution": "6"}])[1].fingerprint != expected


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        (
            {"question": "a"},
            {},
            r"p.jsonl:1: .*no field prompt or messages; it has question.*data.fields.prompt",
        ),
        ({"prompt": None}, {}, "p.jsonl:1: the field prompt is null"),
        ({"prompt": '[{"role": "user", "content": "a'}, {}, "p.jsonl:1: .* is text where a list belongs"),
        ({"messages": "a"}, {}, "p.jsonl:1: .* is text where a list belongs"),
        (["a"], {}, "p.jsonl:1: .* is not a record"),
        ({"prompt": {"a": 1}}, {}, "p.jsonl:1: prompt is .* not text"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, {}, "nothing ahead of its answer"),
        ({"prompt": "a", "images": ["a.png"]}, {}, "this run trains only text"),
        ({"prompt": "a" * 300}, {}, "gives no sample. 1 of 1 prompts dropped"),
        ({"prompt": "a"}, {"seq_len": 16}, "generation.max_tokens=16 leaves a prompt no room"),
        ({"a": "a"}, {"fields": {"text": ("a",)}}, "data.fields.text"),
    ],
)
def test_bad_prompts_are_refused(tmp_path, record, keys, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, [record], **keys)


def test_data_show_prints_prompts_as_text(tmp_path):
    job = make_job(write_records(tmp_path / "p.jsonl", [{"prompt": "[b]\x1b[0m", "answer": 7}]), 16, DISTILL)
    out = io.StringIO()
    show(job.data, load(job), None, 1, Console(file=out), str)
    assert re.search(r"Prompt 1: 7 tokens, from .*p.jsonl:1\n\[b\]\\x1b\[0m\n--- answer: 7", out.getvalue())


@pytest.mark.slow
def test_a_prompt_with_pictures_has_the_processors_tokens(tmp_path):
    from PIL import Image

    from tests.pictures.families import save_family
    from tests.pictures.reference import encoded, own_processor, write_chats

    folder, file = save_family("idefics3", tmp_path / "model"), write_chats(tmp_path, (1, 0, 3))
    data = load(make_job(file, objective=DISTILL, pictures=True, seq_len=512), folder)
    records = map(json.loads, file.read_text().splitlines())
    for prompt, record in zip(prompts_of(data.train), records, strict=True):
        images = [Image.open(tmp_path / name) for name in record["images"]]
        inputs, labels = encoded(own_processor(folder), record["messages"], images)
        answer_starts = [at for at in range(1, labels.shape[1]) if labels[0, at - 1] < 0 <= labels[0, at]]
        assert prompt.ids == inputs["input_ids"][0, : answer_starts[-1]].tolist()
        assert [(x.width, x.height) for x in prompt.pictures] == [image.size for image in images]
        assert (prompt.picture_numbers >= 0).sum() == sum(x.num_features for x in prompt.pictures)
        assert "images" not in prompt.columns or not images
