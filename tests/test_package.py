"""The package as it is installed outside the checkout."""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import hyperlaunch
from hyperlaunch.config.places import recipe_files
from tests.installing import ROOT, Installed, run, snapshot

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
ONE_RANK = ["launch.device=cpu", "launch.nproc_per_node=1", "inductor.mode=none", "train.steps=2"]
TINY = ["+recipe=tiny", "model.num_layers=1", "train.seq_len=16", "run.dir=run", *ONE_RANK]
TEXT = "The tide comes in, and the tide goes out. " * 20


def test_the_version_is_the_projects(tmp_path):
    version = PROJECT["project"]["version"]
    assert hyperlaunch.__version__ == version
    assert run(sys.executable, "-m", "hyperlaunch", "--version", cwd=tmp_path) == f"hyperlaunch {version}\n"


def test_the_wheel_and_the_image_take_every_file_that_a_recipe_names():
    text = "".join(file.read_text() for file in (*ROOT.glob("recipes/*"), *ROOT.glob("configs/*/*")))
    named = set(re.findall(r"\.\./(examples/[\w./-]+)", text))
    in_wheel = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert named and {name: in_wheel.get(name) for name in named} == {x: f"hyperlaunch/{x}" for x in named}
    assert {f"!{name}" for name in in_wheel} <= set((ROOT / ".dockerignore").read_text().split())


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, snapshot(folder / "source"))
    shutil.rmtree(folder / "source")
    return next(folder.glob("*.whl"))


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_trains(origin, tmp_path, request):
    if origin == "wheel":
        installed = Installed(tmp_path, request.getfixturevalue("wheel"))
    else:
        installed = Installed(tmp_path, f"git+{snapshot(tmp_path / 'source').as_uri()}")
        shutil.rmtree(tmp_path / "source")
    look = "from importlib.util import find_spec as find; print(find('transformers'), find('pytest'))"
    assert installed.run(installed.python, "-c", look) == "None None\n"
    assert (installed.packages / "hyperlaunch/py.typed").exists()
    assert [line.split()[0] for line in installed.hyperlaunch("recipes").splitlines()] == list(recipe_files())
    shown = yaml.safe_load(installed.hyperlaunch("+recipe=smollm2_135m", "hardware=h100", "--cfg"))
    chats = [Path(file) for name in ("path", "eval_path") for file in shown["data"][name]]
    assert [file.is_file() and file.is_relative_to(installed.packages) for file in chats] == [True, True]
    assert "kind: Job" in installed.hyperlaunch("kubernetes", "+recipe=smollm2_135m")
    installed.hyperlaunch("+recipe=tiny", "train.steps=20", "launch.device=cpu")
    (folder,) = installed.work.glob("runs/*")
    assert len(found := losses(folder)) == 20 and found[-1] < found[0] - 1


def shows_text(installed, path):
    assert "The tide comes in" in installed.hyperlaunch("data", "show", "+recipe=tiny", f"data.path={path}")


def with_parquet(installed, request):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": [TEXT]}), installed.work / "a.parquet")
    shows_text(installed, "a.parquet")


def with_zstd(installed, request):
    import zstandard

    (installed.work / "a.txt.zst").write_bytes(zstandard.compress(TEXT.encode()))
    shows_text(installed, "a.txt.zst")


def with_datasets(installed, request):
    from tests.hub_server import NAME, serving_hub

    (folder := installed.work / "pushed").mkdir()
    (folder / "train.jsonl").write_text(json.dumps({"text": TEXT}))
    with serving_hub(installed.work / "caches", request.getfixturevalue("monkeypatch")) as hub:
        hub.push(folder)
        shows_text(installed, NAME)


def with_transformers(installed, request):
    from tests.tiny_families import save_tiny

    save_tiny("gpt2", installed.work / "base")
    installed.hyperlaunch(*TINY[:1], *TINY[2:], "model.pretrained=./base", "data.tokenizer=bytes")
    assert len(losses(installed.work / "run")) == 2


def with_pictures(installed, request):
    from tests.pictures.families import save_family
    from tests.pictures.reference import write_chats

    save_family("idefics3", installed.work / "base")
    keys = ["model.pretrained=./base", f"data.path={write_chats(installed.work)}", "run.dir=run", *ONE_RANK]
    keys += ["train.seq_len=320", "train.global_batch_size=2", "train.micro_batch_size=1"]
    installed.hyperlaunch(*keys)
    assert len(losses(installed.work / "run")) == 2


def with_mistral(installed, request):
    """Only `mistral-common` has a template for a tokenizer that comes without one."""
    published = "import mistral_common; print(mistral_common.__path__[0] + '/data/tekken_240911.json')"
    shutil.copy(installed.run(installed.python, "-c", published).strip(), installed.work / "tekken.json")
    chat = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High."}]
    (installed.work / "a.jsonl").write_text(json.dumps({"messages": chat}))
    keys = ["+recipe=tiny", "model.vocab_size=131072", "data.tokenizer=./tekken.json", "data.path=a.jsonl"]
    assert "[INST]Tide?[/INST]" in installed.hyperlaunch("data", "show", *keys)


def with_math(installed, request):
    program = "from hyperlaunch.rewards import math_answer; print(math_answer(['1/2', '3'], ['0.5', '4']))"
    assert installed.run(installed.python, "-c", program) == "[1.0, 0.0]\n"


def with_server(installed, request):
    from tests.sampling.served_kills import write_inputs
    from tests.sampling.vllm_server import serving

    recipe, model = write_inputs(installed.work)
    reward = "def first(completion_ids, **others): return [ids[0] for ids in completion_ids]"
    (installed.work / "own.py").write_text(reward)
    with serving(model) as server:
        installed.hyperlaunch(
            *TINY, *recipe, "objective.rewards=[own.first]", f"generation.server={server.url}"
        )
    assert len(losses(installed.work / "run")) == 2


def with_s3(installed, request):
    bucket = request.getfixturevalue("bucket")
    installed.hyperlaunch(
        *TINY, f"run.dir={bucket.url}/run", f"data.path={bucket.put('a.txt', TEXT.encode())}"
    )
    assert len(bucket.get("run/metrics.jsonl").splitlines()) == 2


def finds_client(scheme):
    """No server of this kind runs on loopback, so the client is only loaded."""

    def check(installed, request):
        program = f"import fsspec; print(fsspec.get_filesystem_class('{scheme}').async_impl)"
        assert installed.run(installed.python, "-c", program) == "True\n"

    return check


def with_tensorboard(installed, request):
    installed.hyperlaunch(*TINY, "log.tensorboard=true")
    assert b"loss" in next(installed.work.glob("run/tensorboard/events*")).read_bytes()


def with_wandb(installed, request):
    installed.hyperlaunch(
        *TINY, "log.wandb_project=tides", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"
    )
    assert b"grad_norm" in next(installed.work.rglob("offline-run-*/*.wandb")).read_bytes()


def with_mlflow(installed, request):
    store = installed.work / "store.db"
    variables = {"MLFLOW_TRACKING_URI": f"sqlite:///{store}", "MLFLOW_DISABLE_TELEMETRY": "true"}
    installed.hyperlaunch(*TINY, "log.mlflow_experiment=tides", **variables)
    assert b"grad_norm" in store.read_bytes()


PARTS = {name.removeprefix("with_"): part for name, part in globals().items() if name.startswith("with_")}
PARTS |= {"gcs": finds_client("gs"), "azure": finds_client("az")}


def test_every_extra_has_a_part():
    """The kernels of `fla` need a GPU. `make gpu-rehearsal` installs that extra, and runs them."""
    assert {*PARTS, "fla", "rehearsal", "dev"} == set(PROJECT["project"]["optional-dependencies"])


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("extra", PARTS)
def test_an_extra_is_enough_for_its_part(extra, wheel, tmp_path, request, monkeypatch):
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(tmp_path / "cache"))
    PARTS[extra](Installed(tmp_path, wheel, extra), request)
