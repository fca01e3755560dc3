"""A URL is refused wherever a local path is taken, and never becomes a folder called `s3:`."""

from pathlib import Path

import pytest

from hyperlaunch.cli.main import main
from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.machine.folders import cache_folder
from hyperlaunch.train.custom_loop import Step

URL = "s3://bucket/x"
PATH_KEYS = [name for name, key in KEYS.items() if key.path and not key.or_url]


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", [*PATH_KEYS, "+recipe", "hardware"])
def test_in_a_key(key):
    with pytest.raises(InputError, match=f"{key.lstrip('+')}.{URL} is a URL"):
        compose([f"{key}={URL}"])


@pytest.mark.parametrize(
    "url", ["gs://b", "S3://b", "https://host/x", "file:///x", "simplecache::s3://b", "s3:/b", "${vars.at}/x"]
)
def test_with_any_scheme(url):
    with pytest.raises(InputError, match=r"lora\.init_from=.* is a URL"):
        compose([f"lora.init_from={url}", "+vars.at=az://b"])


@pytest.mark.parametrize("path", ["./s3:/bucket/x", "runs/12:30/x", "a:b"])
def test_a_path_may_hold_a_colon(path):
    assert compose([f"run.dir={path}"]).run.dir == str(Path.cwd() / path)


def test_the_message_leaves_out_credentials():
    with pytest.raises(InputError, match=r"data\.path=https://host/a\.txt was given with credentials"):
        compose(["data.path=[a.txt,'https://me:password@host/a.txt?signature=1']"])


@pytest.mark.parametrize(
    "command",
    [
        *("export run URL", "export run out --base URL"),
        *("compare run --html URL", "plan --html URL", "plan --dump URL"),
        *("init tiny URL", "init --from URL", "init --from a.yaml URL", "doctor --measure URL"),
        *("train --config-dir URL", "train --config-name URL"),
    ],
)
def test_in_a_command(command, capsys):
    assert main(command.replace("URL", URL).split()) == 2
    assert f"{URL} is a URL" in capsys.readouterr().err


@pytest.mark.parametrize("method", [Step.save, Step.load])
@pytest.mark.parametrize("kind", [str, Path])
def test_in_python(method, kind):
    with pytest.raises(InputError, match="is a URL"):
        method(None, kind(URL))


def test_in_an_export_from_python():
    with pytest.raises(InputError, match="is a URL"):
        export("run", URL)


def test_as_the_cache(monkeypatch):
    monkeypatch.setenv("HYPERLAUNCH_CACHE", URL)
    with pytest.raises(InputError, match=f"HYPERLAUNCH_CACHE={URL} is a URL"):
        cache_folder("data")
