"""What a table stores as text gives the tokens of the plain record, and no picture is dropped unasked."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from hyperlaunch.config import migrations
from hyperlaunch.errors import InputError
from tests.data.making import chat, load, marked, write_records, write_tokenizer
from tests.data.templates import CALLS, call, said

ASKED, ANSWER = chat("a", "b")["messages"]
PARTS = [{"type": "text", "text": "b"}]
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
MIXED = {
    "contents": [
        *(chat("Café/?", answer) for answer in ('Say "oui".\nTwo', "1.50", "true", '{"a": 1}', "[1,2]")),
        chat(PARTS, "b"),
        *({"messages": [ASKED, said("tool", result), ANSWER]} for result in ({"m": 3}, '{"m":  3}')),
    ],
    "messages": [
        {"messages": [ASKED, said("assistant", "", tool_calls=[call(arguments={"port": None, "at": 1})])]},
        {**chat("a", "b"), "tools": [{"name": "tide", "parameters": SCHEMA}]},
        {**chat("a", "b"), "tools": [{"name": "moon", "parameters": {"properties": {}}}]},
    ],
    "prompts": [{"prompt": 'Say "a": ', "completion": "007"}, {"prompt": [ASKED], "completion": [ANSWER]}],
}


@pytest.fixture
def read(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", template=CALLS)

    def read(given, **keys):
        file = write_records(tmp_path / "a.jsonl", [given]) if isinstance(given, dict) else given
        data = load(file, tokenizer=folder, **keys)
        return marked(data.train, folder), data

    return read


@pytest.mark.parametrize("name", MIXED)
def test_fields_of_mixed_types_from_datasets(read, tmp_path, name):
    datasets = pytest.importorskip("datasets")
    file = write_records(tmp_path / "a.jsonl", MIXED[name])
    table = datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path / "arrow"))
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "a.parquet")
    expected, _ = read(file)
    for form in ("saved", "a.parquet"):
        texts, data = read(tmp_path / form)
        assert texts == expected and not data.notes


def with_tool(function):
    return {**chat("a", "b"), "tools": [{"type": "function", "function": function}]}


def with_call(given):
    return {"messages": [ASKED, said("assistant", "", tool_calls=[given])]}


TOOL = {"name": "tide", "parameters": SCHEMA}


@pytest.mark.parametrize(
    ("stored", "plain"),
    [
        *((with_tool(TOOL | {"parameters": spell(SCHEMA)}), with_tool(TOOL)) for spell in (json.dumps, repr)),
        (with_tool(json.dumps(TOOL)), with_tool(TOOL)),
        (
            with_tool(TOOL | {"parameters": SCHEMA | {"properties": json.dumps(SCHEMA["properties"])}}),
            with_tool(TOOL),
        ),
        (with_call(call() | {"function": json.dumps(call()["function"])}), with_call(call())),
        (with_call(call(arguments=json.dumps('{"port": "Oban"}'))), with_call(call())),
        (with_call(call(arguments="{'port': 'Oban'}")), with_call(call())),
        *((chat("a", parts), chat("a", "b")) for parts in (json.dumps(PARTS), repr(PARTS))),
        (chat("a", [json.dumps(PARTS[0] | {"image": None})]), chat("a", "b")),
        ({"prompt": repr([ASKED]), "completion": repr([ANSWER])}, chat("a", "b")),
        ({"prompt": "a", "completion": json.dumps([ANSWER])}, chat("a", "b")),
        ({"prompt": "a", "completion": [ASKED, ANSWER]}, chat("a", "b")),
        ({"prompt": [ASKED], "completion": [said("user", "a, please"), ANSWER]}, chat("a, please", "b")),
        (
            {"messages": [ASKED, ANSWER | {"train": "False"}, ASKED, ANSWER]},
            {"messages": [ASKED, ANSWER | {"train": False}, ASKED, ANSWER]},
        ),
    ],
)
def test_another_spelling_gives_the_same_tokens_and_a_resume_can_say_so(read, stored, plain):
    (texts, data), (expected, clean) = read(stored), read(plain)
    assert texts == expected and not data.notes and not clean.corrections
    assert data.corrections[0].partition("a.jsonl:1: ")[2] in migrations.CORRECTIONS


@pytest.mark.parametrize("answer", ['[{"type": "text", "text": "b", "box": [1, 2]}]', '["b"]', "[]"])
def test_an_answer_in_json_stays_as_it_is(read, answer):
    assert read(chat("a", answer))[0][0].endswith(f"[{answer}<end>]")


def test_a_link_or_a_path_beside_a_text_is_no_picture(read):
    assert read({"text": "ab", "image_url": "a.png", "meta": {"path": "a.py"}})[0] == ["a[b<end>]"]


def test_a_question_that_is_asked_again_stays(read):
    record = {"prompt": [ASKED], "completion": [ANSWER, ASKED, ANSWER]}
    assert read(record)[0] == read(chat("a", "b", "a", "b"))[0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (with_tool(TOOL | {"parameters": '{"type": '}), "parameters .* not valid JSON"),
        ({"prompt": '[{"role": "user", "content": "a', "completion": "b"}, "is text where a list belongs"),
        ({"prompt": "a ", "completion": "b", "label": False}, "label is false, which marks a bad answer"),
        ({"messages": [ASKED, ANSWER | {"loss_weight": 0.5}]}, "message 2 has the loss_weight 0.5"),
    ],
)
def test_what_would_be_trained_wrongly_is_refused(read, record, message):
    with pytest.raises(InputError, match=rf"a\.jsonl:1: .*{message}"):
        read(record)


@pytest.mark.parametrize(
    "record",
    [
        {**chat("a", "b"), "images": ["cat.png"]},
        {**chat("a", "b"), "Image": "cat.png"},
        {**chat("a", "b"), "audio": {"array": [0.5]}},
        {"messages": [ASKED | {"images": ["cat.png"]}, ANSWER]},
        chat([{"type": "image"}, {"type": "text", "text": "a"}], "b"),
        chat(
            json.dumps([{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": "a"}]), "b"
        ),
    ],
)
def test_pictures_are_refused_until_the_key_accepts_their_loss(read, record):
    with pytest.raises(InputError, match=r"a\.jsonl:1: .* holds (a picture|audio).*allow_dropped=\[media\]"):
        read(record)
    texts, data = read(record, allow_dropped=("media",))
    assert texts == read({**chat("a", "b"), "images": []})[0] and "is left out" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "value"), [("images", ["a.png"]), ("scan", {"bytes": b"PNG", "path": None})]
)
def test_a_picture_in_a_later_row_of_a_table_is_found(read, tmp_path, name, value):
    rows = [{**chat("a", "b"), name: None}, {**chat("a", "b"), name: value}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=f"row 2: the field {name} holds a picture"):
        read(tmp_path / "a.parquet")
