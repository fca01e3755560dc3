import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperlaunch.data.sources import records, text
from hyperlaunch.errors import InputError
from tests.data.making import chat, load, marked, write_records

RECORDS = [
    {"text": "the cat\u2028sat\u0085 é 猫 🐈"},
    {"prompt": "Q:\r\n", "completion": " yes"},
    chat("Hi", "Ho"),
]
EXPECTED = ["t[he cat\u2028sat\u0085 é 猫 🐈]", "Q:\r\n[ yes]", "user: Hi\n\nassistant: [Ho\n\n]"]
LINES = [json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS]
CLEAN = "".join(LINES)
SAVED = {
    "clean.jsonl": CLEAN.encode(),
    "mark.jsonl": CLEAN.encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES),
    "crlf.jsonl": CLEAN.replace("\n", "\r\n").encode(),
    "blank.jsonl": ("\n" + CLEAN.replace("\n", "\n \t\n\n")).encode(),
    "utf16.jsonl": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf16be.jsonl": CLEAN.encode("utf-16-be"),
    "UPPER.JSONL": CLEAN.encode(),
    "unended.ndjson": CLEAN.rstrip().encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "pretty_array.jsonl": json.dumps(RECORDS, indent=2).encode(),
    "pretty.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "members.jsonl.GZ": b"".join(gzip.compress(line.encode()) for line in LINES),
    "frames.jsonl.zst": b"".join(zstandard.compress(line.encode()) for line in LINES),
    "misnamed.jsonl": gzip.compress(CLEAN.encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED)
def test_records_as_people_save_them(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "BLOCK_BYTES", 17)
    (tmp_path / name).write_bytes(SAVED[name])
    assert marked(load(tmp_path / name).train) == EXPECTED


PROSE = "the cat é\n\nsat\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", PROSE.encode("utf-8-sig")),
        ("a.txt", PROSE.replace("\n", "\r\n").encode()),
        ("a.txt", PROSE.replace("\n", "\r").encode()),
        ("A.TXT", PROSE.encode("utf-16")),
        ("a.txt", PROSE.rstrip().encode()),
        ("a.txt.gz", gzip.compress(PROSE.encode(), mtime=0)),
    ],
)
def test_text_as_people_save_it(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(text, "BLOCK_BYTES", 5)
    (tmp_path / name).write_bytes(content)
    samples = load(tmp_path / name, seq_len=1).train
    batch = samples.batch(range(len(samples)))
    assert bytes([batch.tokens[0, 0], *batch.labels[:, 0]]) == PROSE.encode()
    assert batch.positions is None


def test_parquet_gives_the_same_samples_and_fingerprint(tmp_path):
    names = ("text", "prompt", "completion", "messages")
    table = pyarrow.table({name: [record.get(name) for record in RECORDS] for name in names})
    pyarrow.parquet.write_table(table, tmp_path / "a.PARQUET", row_group_size=2)
    data = load(tmp_path / "a.PARQUET")
    assert marked(data.train) == EXPECTED
    assert data.fingerprint == load(write_records(tmp_path / "b.jsonl", RECORDS)).fingerprint


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4), st.integers(4, 30))
@pytest.mark.long
def test_no_block_boundary_changes_a_record_or_its_line(tmp_path_factory, given_records, block_bytes):
    file = tmp_path_factory.getbasetemp() / "blocks.jsonl"
    file.write_text("".join(json.dumps(record) + "\r\n\n" for record in given_records))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_BYTES", block_bytes)
        found = list(records.read_records(file, (), lambda count: None))
    assert found == [(2 * at + 1, record) for at, record in enumerate(given_records)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "no brace"', "not valid JSON"),
        (b"{'text': 'Python'}", "not valid JSON"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not valid UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'"bare"', "is not a record"),
        (b'{"Text": "a"}', r"it has Text\. Did you mean Text\? .*data\.fields\.text=NAME"),
        (b'{"text": null}', "the field text is null"),
        (b'{"text": ["a"]}', "not text"),
        (b'{"prompt": "a", "completion": 1.50}', "completion is 1.5, which is not text"),
        (b'{"prompt": "a", "answer": "b"}', r"no field completion; it has prompt, answer\."),
        (b'{"messages": "Hi"}', "text where a list belongs"),
        (b'{"messages": ["Hi"]}', "no list of messages"),
        (b'{"messages": [{"from": "human"}]}', r"message 1 has no role.*data\.fields\.role"),
        (b'{"messages": [{"role": "user"}]}', "message 1 has no content"),
        (b'{"messages": [{"role": "asistant", "content": ""}]}', 'the role "asistant"'),
        (
            b'{"messages": [{"role": "user", "content": [{"image": "a"}]}]}',
            "a part of a message holds a picture",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_record_is_named_by_file_and_line(tmp_path, own_cache, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "ok"}\r\n\r\n' + line + b'\r\n{"text": "ok"}\r\n')
    with pytest.raises(InputError, match=rf"a\.jsonl:3: .*{message}"):
        load(tmp_path / "a.jsonl")
    assert not list(own_cache.glob("data/*/tokens/*/*"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(CLEAN.encode())[:-12], "compressed data is damaged"),
        ("a.jsonl.zst", zstandard.compress(CLEAN.encode())[:-3], "compressed data is damaged"),
        ("a.json", json.dumps(RECORDS).encode()[:-1], "ends inside its array"),
        ("a.parquet", b"version 1\noid sha256", "cannot be read as Parquet"),
        ("a.jsonl", b"\n", "gives no sample. It is empty"),
        ("a.txt", b"", "gives no sample. It is empty"),
        ("a.txt", b"short\n", "has 6 tokens, and a sequence needs 257"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_empty_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_a_broken_row_is_named(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["ok"] * 299 + [None]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, row 300: the field text is null"):
        load(tmp_path / "a.parquet")


def test_a_named_field_wins_and_a_mistyped_one_has_no_fallback(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"body": "mine", "text": "other", **chat("Hi", "Ho")}])
    assert marked(load(file, fields={"text": ("body",)}).train) == ["m[ine]"]
    with pytest.raises(InputError, match=r"no field bdy; .*Did you mean body\?"):
        load(file, fields={"text": ("bdy",)})
