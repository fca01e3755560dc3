"""Downloads, by the hub's real client from a stand-in server."""

import os
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from hyperlaunch.errors import InputError
from hyperlaunch.hub.downloads import download
from hyperlaunch.hub.model_files import resolve_pretrained, weight_files
from tests.data.making import write_tokenizer
from tests.hub_server import NAME, serving_hub

SMALL = {"config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def push(hub, tmp_path):
    def push(text, branch="main", extra=()):
        for name in (*SMALL, *extra, "model.safetensors", "onnx/config.json"):
            (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "repo" / name).write_text(f"{name} {text}")
        return hub.push(tmp_path / "repo", branch)

    return push


def fetch(revision=None):
    return download("model.pretrained", NAME, revision)


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_a_whole_download_needs_no_request(hub, push):
    extra = {"additional_chat_templates/tool_use.jinja", "odd[1].json"}
    commit = push("first", extra=extra)
    folder = fetch()
    assert folder.name == commit and files_in(folder) == SMALL | extra
    hub.requests.clear()
    assert fetch() == fetch(commit) == fetch(f"main@{commit}") == folder
    assert not hub.requests


@pytest.mark.parametrize("file", sorted(SMALL))
def test_an_interrupted_download_is_refused_until_it_is_whole(hub, push, file):
    push("first")
    hub.withheld = {file}
    with pytest.raises(InputError, match="the download goes on where it ended"):
        fetch()
    hub.withheld, hub.is_down = set(), True
    with pytest.raises(InputError, match="the hub did not give it"):
        fetch()
    hub.is_down = False
    assert files_in(fetch()) == SMALL


def test_what_another_program_left_is_completed_at_its_commit(push):
    commit = push("first")
    for file in SMALL - {"chat_template.jinja"}:
        hf_hub_download(NAME, file)
    push("second")
    folder = fetch()
    assert folder.name == commit
    assert (folder / "chat_template.jinja").read_text() == "chat_template.jinja first"


def test_without_the_hub_the_cache_serves_and_says_so(hub, push, capsys):
    commit = push("first")
    hf_hub_download(NAME, "config.json")
    hub.is_down = True
    assert fetch().name == fetch("main").name == commit
    assert "which the hub did not confirm: 403" in capsys.readouterr().err


@pytest.mark.parametrize("has_single_file", [True, False])
def test_a_single_file_of_weights_outranks_an_index_left_beside_it(hub, push, tmp_path, has_single_file):
    push("first", extra=["shard.safetensors"])
    (tmp_path / "repo/model.safetensors.index.json").write_text('{"weight_map": {"w": "shard.safetensors"}}')
    if not has_single_file:
        (tmp_path / "repo/model.safetensors").unlink()
    hub.push(tmp_path / "repo")
    folder = resolve_pretrained(NAME)
    expected = [folder / ("model.safetensors" if has_single_file else "shard.safetensors")]
    assert weight_files(folder) == list(folder.glob("*.safetensors")) == expected


def test_a_named_branch_is_looked_up_and_a_commit_stays(push):
    first = push("first")
    assert fetch().name == first
    second, other = push("second"), push("other", branch="dev")
    assert [fetch(revision).name for revision in ("main", "dev", first)] == [second, other, first]
    assert fetch(f"main@{first}").name == first
    with pytest.raises(InputError, match=r"model.pretrained=owner/model at revision absent .* 404"):
        fetch("absent")


@pytest.mark.ranks
@pytest.mark.fresh
def test_redirected_output_has_no_download_bars(hub, tmp_path):
    write_tokenizer(tmp_path / "repo")
    (tmp_path / "repo/config.json").write_text("{}")
    hub.push(tmp_path / "repo")
    (tmp_path / "a.txt").write_text("The tide turns at noon. " * 20)
    command = [sys.executable, "-m", "hyperlaunch", "data", "show", f"model.pretrained={NAME}"]
    command += [f"data.path={tmp_path / 'a.txt'}", "train.seq_len=16"]
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("PROGRESS_BARS")}
    done = subprocess.run(command, env=inherited, capture_output=True, check=True)
    assert hub.requests and b"tide" in done.stdout
    assert b"\r" not in done.stderr and b"%|" not in done.stderr
