import csv
import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pytest

from hyperlaunch.data.sources import text
from hyperlaunch.errors import InputError
from tests.data.making import chat, load, marked, write_records

HEADER = ["prompt", "completion"]
ROWS = [["007", "NA"], ['a, "b"; c\td', "1e5"], ["two\nlines\u2028", " é 猫"]]
EXPECTED = ["007[NA]", 'a, "b"; c\td[1e5]', "two\nlines\u2028[ é 猫]"]


def written(rows, **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | options).writerows(rows)
    return out.getvalue()


CLEAN = written([HEADER, *ROWS])
SAVED = {
    "clean.csv": CLEAN.encode(),
    "windows.CSV": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CLEAN.replace("\n", "\r").rstrip().encode(),
    "tabs.tsv": written([HEADER, *ROWS], delimiter="\t").encode(),
    "unicode_text.csv": written([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "semicolons.csv": ("sep=;\n" + written([HEADER, *ROWS], delimiter=";")).encode(),
    "quoted.csv": written([HEADER, *ROWS], quoting=csv.QUOTE_ALL).encode(),
    "typed.csv": written([["Prompt ", "COMPLETION"], *ROWS], quoting=csv.QUOTE_ALL)
    .replace('","', '", "')
    .encode(),
    "padded.csv": written(
        [["", "", ""], *([*row, ""] for row in [HEADER, *ROWS]), [], ["", "", ""]]
    ).encode(),
    "pandas.csv": written([["", *HEADER], *([at, *row] for at, row in enumerate(ROWS))]).encode(),
    "joined.csv": b"".join(written([HEADER, row]).encode("utf-8-sig") for row in ROWS),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_and_spreadsheets_save_them(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "BLOCK_BYTES", 7)
    (tmp_path / name).write_bytes(SAVED[name])
    data = load(tmp_path / name)
    assert marked(data.train) == EXPECTED and not data.notes


def table(folder, content):
    (folder / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(folder / "a.csv")


def test_a_title_and_a_column_that_is_not_read_are_reported(tmp_path):
    data = table(tmp_path, "My questions,,\n\nprompt,completion,grade\na,b,bad\n")
    assert marked(data.train) == ["a[b]"]
    assert "a.csv:4: training does not use the field grade" in data.notes[0]
    assert "a.csv:1: the line stands above the header" in data.notes[1]


def test_stray_quotes_that_join_the_rows_of_a_tsv_are_reported(tmp_path):
    data = table(tmp_path, 'prompt\tcompletion\na\t"b\nc\td\ne\t5"\nf\tg\n')
    assert "a.csv:2: a quoted cell runs over several lines" in data.notes[0]


def test_one_column_has_no_separator_and_no_limit_to_a_cell(tmp_path):
    assert marked(table(tmp_path, 'text\na, b; c\n"d, e"\n').train) == ["a[, b; c]", "d[, e]"]
    assert table(tmp_path, "text\n" + "a" * 200_000).num_tokens == 200_000


def test_chats_in_a_cell_and_kinds_that_share_a_table(tmp_path):
    messages = chat('It\'s "Hi"', "Ho")["messages"]
    rows = [["messages", "text", *HEADER], [json.dumps(messages), "", "", ""], [repr(messages), "", "", ""]]
    data = table(tmp_path, written([*rows, ["", "ab", "", ""], ["", "", "c", "d"]]))
    assert marked(data.train) == [*['user: It\'s "Hi"\n\nassistant: [Ho\n\n]'] * 2, "a[b]", "c[d]"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('prompt,completion\n"a\nb",c\nd,e,f\n', ":4: the header has 2 cells, and this row has 3.* a comma"),
        ("prompt;completion\na;b\nc\n", ":3: the header has 2 cells, and this row has 1.* a semicolon"),
        ('prompt,completion\na,"b\nc,d\n', ":2: a cell opens with a quote"),
        ('prompt,completion\n"a \\"b\\"",c\n', ":2: a cell opens with a quote"),
        (
            "question,answer\nWhich?,text\na,b\n",
            ":1: the header 'question,answer' names no column.*data.fields",
        ),
        ("prompt,answer\na,b\n", ":2: the record has no field completion"),
        ("text,Text\na,b\n", ":1: two columns are named text"),
        ("text\ncaf\xe9\n".encode("cp1252"), ":2: byte 0xe9 is not valid UTF-8"),
        ('messages\n"[{""role"": ""user"""\n', ":2: .* valid JSON"),
        ("prompt,completion\n", " gives no sample"),
        ("", " gives no sample"),
    ],
)
def test_a_table_that_is_ambiguous_or_broken_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.csv{message}"):
        table(tmp_path, content)


def test_arrow_files_of_both_formats(tmp_path):
    records = [chat(str(number), "b") | {"label": 1} for number in range(300)]
    expected, content = load(write_records(tmp_path / "a.jsonl", records)), pyarrow.Table.from_pylist(records)
    pyarrow.feather.write_feather(content, tmp_path / "file.arrow", chunksize=280)
    with pyarrow.ipc.new_stream(tmp_path / "stream.arrow", content.schema) as writer:
        writer.write_table(content)
    for name in ("file.arrow", "stream.arrow"):
        data = load(tmp_path / name)
        assert data.fingerprint == expected.fingerprint
        assert f"{name}, row 1: training does not use the field label" in data.notes[0]
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
        with pytest.raises(InputError, match="cannot be read as Arrow"):
            load(tmp_path / name)
