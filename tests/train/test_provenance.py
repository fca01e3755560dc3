"""A run keeps the user's code and the libraries' versions, and says when they have changed."""

import json
import sys
from importlib import metadata

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import load_run
from hyperlaunch.run_folder.provenance import code_changes
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.trainer import train
from tests.train.runs import run_here, token_file

FILES = {
    "kept_model.py": """\
import psutil
from torch import nn
from kept_parts.scale import SCALE

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(33, 4), nn.Linear(4, 33))

    def forward(self, tokens):
        import kept_late
        return super().forward(tokens) * SCALE * kept_late.SCALE
""",
    "kept_parts/__init__.py": "",
    "kept_parts/scale.py": "SCALE = 1.0\n",
    "kept_late.py": "SCALE = 1.0\n",
    "kept_pass.py": """\
from hyperlaunch import GraphPass

class Nothing(GraphPass):
    name = "nothing"

    def run(self, step):
        return "nothing"
""",
    "kept_unused.py": "",
}


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("kept_")]:
        del sys.modules[name]


@pytest.mark.long
def test_the_users_files_are_kept_and_an_edit_is_reported(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    request.addfinalizer(forget_modules)
    (tmp_path / "kept_parts").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    tokens = token_file(tmp_path / "tokens.npy", 4)
    keys = [
        *(
            "model._target_=kept_model.Net",
            "passes.extra=[{_target_: kept_pass.Nothing, after: canonicalize}]",
        ),
        *(f"data.path={tokens}", "train.seq_len=8", "train.global_batch_size=1", "run.dir=run"),
        *("inductor.mode=none", "launch.device=cpu"),
    ]
    run_here(train, compose([*keys, "train.steps=1"]))
    first = json.loads((tmp_path / "run/provenance.json").read_text())
    copies = tmp_path / "run" / first["source_folder"]
    kept = {name: (copies / name).read_text() for name in first["sources"] if name.startswith("kept_")}
    assert kept == {name: text for name, text in FILES.items() if name != "kept_unused.py"}
    assert not any(name.startswith(("torch", "hyperlaunch")) for name in first["sources"])
    assert all(first["versions"][name] == metadata.version(name) for name in ("torch", "psutil"))
    checkpoint = tmp_path / "run/checkpoints/step-00000001"
    assert code_changes(Job(load_run(checkpoint)), checkpoint) == []

    forget_modules()
    edited = ("kept_late.py", "kept_parts/scale.py", "kept_pass.py")
    for name in (*edited, "kept_unused.py"):
        (tmp_path / name).write_text(FILES[name] + "SCALE = 2\n")
    evaluated = run_here(evaluate_run, load_run("run", [f"data.eval_path={tokens}"]))
    forget_modules()
    for shown in (evaluated, run_here(train, compose([*keys, "train.steps=2"]))):
        assert shown.count("has been edited") == len(edited)
        for name in edited:
            assert (
                f"{tmp_path / name} has been edited" in shown and f"{first['source_folder']}/{name}" in shown
            )
    assert (copies / "kept_late.py").read_text() == FILES["kept_late.py"]
    assert len(list(copies.parent.iterdir())) == 2


@pytest.mark.usefixtures("eager")
def test_another_version_of_a_library_is_reported_once(tmp_path, go, monkeypatch):
    go("run", "train.steps=1")
    assert not (tmp_path / "run/source").exists()
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "99.0" if name == "numpy" else version(name))
    assert f"checkpoint: numpy was {version('numpy')} and is 99.0." in go("run", "train.steps=2")
    assert "numpy" not in go("run", "train.steps=3")
