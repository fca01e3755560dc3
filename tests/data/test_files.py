import subprocess
import sys

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.data.load import check_sources, load_data
from hyperlaunch.data.sources.files import find_source
from hyperlaunch.errors import InputError
from tests.data.making import load, make_run, marked, write_records

AWKWARD = "run [1], a=b é"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("some text\n")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("", ["B.TXT", "a[1].txt", "a1.txt", "deep/c.jsonl.gz"]),
        ("a[1].txt", ["a[1].txt"]),
        ("a[0-9].txt", ["a1.txt"]),
        ("a*.txt", ["a[1].txt", "a1.txt"]),
        ("**", ["B.TXT", "a[1].txt", "a1.txt", "deep/c.jsonl.gz"]),
        ("**/*.gz", ["deep/c.jsonl.gz"]),
    ],
)
def test_files_folders_and_globs_below_an_awkward_folder(tmp_path, entry, expected):
    folder = tmp_path / AWKWARD
    touch(folder, "a1.txt", "a[1].txt", "B.TXT", "deep/c.jsonl.gz", "._a1.txt", ".git/d.txt", "make.py")
    source = find_source("data.path", str(folder / entry))
    assert [str(file.relative_to(folder)) for file in source.files] == sorted(expected)


def test_a_folder_that_links_to_itself_is_read_once(tmp_path):
    touch(tmp_path, "a.txt")
    (tmp_path / "again").symlink_to(tmp_path)
    assert find_source("data.path", str(tmp_path)).files == (tmp_path / "a.txt",)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("trian.txt", r"data\.path: .*trian\.txt does not exist\. Did you mean train\.txt\?"),
        ("*.parquet", r"data\.path: no file matches"),
        ("other/table.xlsx", r"table\.xlsx has an unknown ending\. Use files that end in \.txt"),
        ("other", "other holds no data file"),
        ("broken.txt", r"broken\.txt is not a readable file"),
    ],
)
def test_a_path_without_data_is_refused(tmp_path, entry, message):
    touch(tmp_path, "train.txt", "other/table.xlsx")
    (tmp_path / "broken.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=message):
        check_sources(make_run(tmp_path / entry).data)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval_path": ["/no/such.txt"]}, r"data\.eval_path: /no/such\.txt does not exist"),
        ({"tokenizer": "/no/such"}, r"data\.tokenizer: /no/such does not exist"),
        ({"chat_template": "/no/such.jinja"}, r"data\.chat_template: /no/such\.jinja is not a file"),
        ({"fields": {"text": ("body",)}}, r"data\.fields has no effect"),
        ({"weights": (1.0, 2.0)}, r"data\.weights has 2 entries and data\.path has 1"),
        ({"split": ("test",)}, r"data\.split has no effect: data\.path names no data set with splits"),
        ({"eval_split": ("test",)}, r"data\.eval_split has no effect"),
        ({"subset": ("en",)}, r"data\.subset has no effect: data\.path names no hub id"),
        ({"revision": ("v1",)}, r"data\.revision has no effect"),
        ({"eval_fraction": 1}, "leaves nothing to train on"),
        ({"eval_fraction": 0.1, "eval_path": ["b.txt"]}, "both say what to evaluate on"),
        ({"weights": (0.0,)}, "needs numbers above 0"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, keys, message):
    touch(tmp_path, "a.txt")
    with pytest.raises(InputError, match=message):
        check_sources(make_run(tmp_path / "a.txt", **keys).data)


def test_skipped_files_are_reported(tmp_path):
    touch(tmp_path, "a.txt", "eval.txt", "README.md")
    notes = "\n".join(load(tmp_path, eval_path=[tmp_path / "eval.txt"], seq_len=1).notes)
    assert "skipped 1 file with an unknown ending, such as README.md" in notes


def test_tables_and_binary_files_beside_other_data_stay_out_of_it(tmp_path):
    touch(tmp_path, "a.txt", "labels.csv", "weights.bin")
    data = load(tmp_path, seq_len=1)
    assert data.fingerprint == load(tmp_path / "a.txt", seq_len=1).fingerprint
    assert "skipped 2 files of another format, such as labels.csv" in data.notes[0]


def test_the_default_corpus_says_what_it_is():
    data = load(seq_len=64, vocab_size=256)
    assert "Python's standard library" in data.notes[0]
    assert len(data.train) > 50_000
    assert b"import " in bytes(data.train.batch(range(200)).tokens.ravel().tolist())


@pytest.mark.parametrize(
    ("choice", "record", "expected"),
    [
        (
            "alpaca",
            {"instruction": "Add", "input": "1 2", "output": "3", "text": "x"},
            "user: Add\n\n1 2\n\nassistant: [3\n\n]",
        ),
        ("alpaca", {"instruction": "Add", "input": "", "output": "0"}, "user: Add\n\nassistant: [0\n\n]"),
        (
            "sharegpt",
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
            "user: Hi\n\nassistant: [Ho\n\n]",
        ),
    ],
)
def test_the_shipped_choices_map_their_fields(tmp_path, choice, record, expected):
    file = write_records(tmp_path / AWKWARD / "a.jsonl", [record])
    run = compose([f"data={choice}", f"data.path={file}"])
    assert marked(load_data(Job(run).data, None, None).train) == [expected]


def test_a_named_field_that_no_record_has_is_reported(tmp_path):
    records = [{"question": "a", "answer": "b"}, {"question": "a", "context": "c", "answer": "b"}]
    file = write_records(tmp_path / "a.jsonl", records)
    fields = {"prompt": ("question", "context", "hnit"), "completion": ("answer",), "text": ("x", "y")}
    for _ in range(2):  # the second time from the cache
        assert load(file, fields=fields).notes == [
            f"data.fields names hnit, and no record of {file} has that field."
        ]


def test_a_missing_file_ends_the_command_with_one_message(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "hyperlaunch", "data.path=gone.jsonl"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imports = [line.split("|")[-1].strip() for line in done.stderr.splitlines() if line.startswith("import ")]
    said = "".join(line for line in done.stderr.splitlines() if not line.startswith("import "))
    assert done.returncode == 2
    assert "gone.jsonl does not exist" in said and "Traceback" not in said
    assert "hyperlaunch.data.load" in imports and "torch" not in imports
    assert not list(tmp_path.iterdir())


def test_a_damaged_folder_from_save_to_disk_is_named_as_such(tmp_path):
    touch(tmp_path, "train/data-00000-of-00001.arrow", "train/state.json", "train/dataset_info.json")
    with pytest.raises(InputError, match=r"train/state\.json is not as save_to_disk writes it"):
        check_sources(make_run(tmp_path).data)


def test_an_empty_saved_split_is_named_and_its_metadata_is_no_data(tmp_path):
    (tmp_path / "dataset_info.json").write_text('{"text": "metadata"}')
    (tmp_path / "state.json").write_text('{"_data_files": []}')
    with pytest.raises(InputError, match="has no rows"):
        check_sources(make_run(tmp_path).data)


def test_a_local_tokenizer_has_no_revision(tokenizer):
    with pytest.raises(InputError, match="has no revisions"):
        check_sources(make_run(tokenizer=tokenizer, tokenizer_revision="main").data)
