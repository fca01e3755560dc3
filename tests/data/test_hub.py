"""Data sets of the `datasets` library: saved folders, Arrow files, and the hub's stand-in on loopback."""

import socket
from dataclasses import replace

import pytest
from huggingface_hub import constants

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import CONFIG_FILE, save_run
from hyperlaunch.data.load import is_packed, load_data
from hyperlaunch.errors import InputError
from hyperlaunch.train.resolve import pin_revisions
from tests.data.making import chat, load, make_run, marked, write_records
from tests.hub_server import NAME, serving_hub

datasets = pytest.importorskip("datasets")

CARD = """---
configs:
- config_name: tides
  data_files: [{split: train, path: tides/train.jsonl}, {split: test, path: tides/test.jsonl}]
- config_name: moons
  data_files: [{split: train, path: moons/train.jsonl}]
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving_hub(tmp_path / "caches", monkeypatch) as hub:
        # The library has read its variables already. With the last two it would ask other hosts.
        settings = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": False,
            "HF_DATASETS_CACHE": tmp_path / "caches/datasets",
            "DOWNLOADED_DATASETS_PATH": tmp_path / "caches/downloads",
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        yield hub


def push(hub, folder, word="tide", branch="main"):
    write_records(folder / "tides/train.jsonl", [{"text": f"-{word} {number}"} for number in range(4)])
    write_records(folder / "tides/test.jsonl", [{"text": "-held"}])
    write_records(folder / "moons/train.jsonl", [chat("Moon?", "Full.")])
    (folder / "README.md").write_text(CARD)
    return hub.push(folder, branch)


def test_subsets_splits_and_slices_and_only_their_files(hub, tmp_path):
    push(hub, tmp_path / "repo")
    run = compose([f"data.path=[{NAME},{NAME}]", "data.subset=[tides,moons]", "data.shuffle=false"])
    run = replace(run, data=replace(run.data, split=("train[:50%]", "train")))
    assert is_packed(Job(run).data) and not hub.requests
    data = load_data(Job(run).data, None, None)
    assert marked(data.train) == ["-[tide 0]", "-[tide 1]", "user: Moon?\n\nassistant: [Full.\n\n]"]
    assert not any("resolve" in path and "test.jsonl" in path for path in hub.requests)
    assert marked(load(NAME, subset=("tides",), eval_split=("test",)).eval) == ["-[held]"]


def test_slices_that_overlap_are_refused(hub, tmp_path):
    push(hub, tmp_path / "repo")
    keys = {"subset": ("tides",), "split": ("train[:75%]",)}
    assert marked(load(NAME, **keys, eval_split=("train[-1:]",)).eval) == ["-[tide 3]"]
    with pytest.raises(InputError, match=r"both have rows 3 to 3 of owner/model"):
        load(NAME, **keys, eval_split=("test+train[-2:]",))


def test_mixed_types_on_the_hub(hub, tmp_path):
    records = [chat("a", 'Say "b"'), chat([{"type": "text", "text": "c"}], "d")]
    file = write_records(tmp_path / "repo/train.jsonl", records)
    hub.push(tmp_path / "repo")
    assert marked(load(NAME).train) == marked(load(file).train)


def test_a_resume_reads_its_own_commit_without_the_hub(hub, tmp_path, capsys):
    first = push(hub, tmp_path / "repo")
    run = make_run(NAME, subset=("tides",))
    pinned = pin_revisions(Job(run), None)
    assert pinned.recipe.data.revision == (first,)
    fingerprint = load_data(pinned.data, None, None).fingerprint
    save_run(pinned.recipe, tmp_path / CONFIG_FILE)

    hub.is_down = True
    assert load_data(Job(run).data, None, None).fingerprint == fingerprint
    assert f"using commit {first}, which the hub did not confirm" in capsys.readouterr().err

    hub.is_down, second = False, push(hub, tmp_path / "repo", "wave")
    hub.requests.clear()
    assert load_data(pin_revisions(Job(run), tmp_path).data, None, None).fingerprint == fingerprint
    assert not hub.requests
    moved = pin_revisions(Job(make_run(NAME, subset=("tides",), revision=("main",))), tmp_path)
    assert moved.recipe.data.revision == (f"main@{second}",)
    assert marked(load_data(moved.data, None, None).train)[0] == "-[wave 0]"


def test_the_cells_of_a_csv_file_on_the_hub_stay_text(hub, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/train.csv").write_text("prompt,completion\n007,NA\n08,1e5\n")
    hub.push(tmp_path / "repo")
    assert marked(load(NAME).train) == ["007[NA]", "08[1e5]"]


def test_each_failure_names_its_cause(hub, tmp_path, monkeypatch):
    def refused(message, name=NAME, **keys):
        with pytest.raises(InputError, match=message):
            load(name, **{key: (value,) for key, value in keys.items()})

    push(hub, tmp_path / "repo")
    refused(r"has several subsets\. Set data\.subset to one of tides, moons\.")
    refused(r"data\.subset: .* has no subset tide\. Did you mean tides\?", subset="tide")
    refused(
        r"data\.split: .* has no split dev\. Set data\.split to one of train, test",
        subset="tides",
        split="dev",
    )
    refused(r"data\.split=train\[a\] selects no part", subset="tides", split="train[a]")
    refused(r"data\.split=train\[:0\] selects no part", subset="tides", split="train[:0]")
    refused(r"data\.revision: .* has no revision v9", revision="v9")
    refused(r"data\.revision: .* has no revision 0000", revision="0" * 40)
    refused("is no file or folder, and the hub has no such data set", name="owner/other")
    hub.is_gated = True
    refused(r"is a gated data set\. Accept its terms", subset="moons")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        refused("the hub cannot be reached", revision="v1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused("the hub cannot be reached", revision="v1")


def test_a_mistyped_path_is_not_taken_for_a_hub_id(hub, tmp_path):
    (tmp_path / "data/train").mkdir(parents=True)
    for entry in ("data/trian", "gone/train.jsonl"):
        with pytest.raises(InputError, match=f"{tmp_path / entry} does not exist"):
            load_data(Job(compose([f"data.path={entry}"])).data, None, None)
    assert not hub.requests


def test_saved_folders_give_their_split_and_nothing_else(tmp_path):
    train = datasets.Dataset.from_list([chat("a", "b"), chat("c", "d"), chat("e", "f")])
    saved = datasets.DatasetDict(train=train, test=train.select([1]))
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    # This leaves a cache of its own in the folder.
    datasets.load_from_disk(tmp_path / "saved/train").map(lambda record: chat("x", "y"))
    data = load(tmp_path / "saved", eval_split=("test",))
    assert data.fingerprint == load(write_records(tmp_path / "a.jsonl", train)).fingerprint
    assert data.fingerprint == load(tmp_path / "saved/train").fingerprint and not data.notes
    assert marked(data.eval) == ["user: c\n\nassistant: [d\n\n]"]
    with pytest.raises(InputError, match=r"data\.split: .*saved has no split tset\. Did you mean test\?"):
        load(tmp_path / "saved", split=("tset",))
    with pytest.raises(InputError, match="holds the splits train, test, which must not be mixed"):
        load(tmp_path)
