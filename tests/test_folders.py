import tempfile
from pathlib import Path

import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.machine.folders import cache_folder, local_cache_folder


@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [("", "", "/me/.cache/hyperlaunch"), ("", "/xdg", "/xdg/hyperlaunch"), ("~/mine", "/xdg", "/me/mine")],
)
def test_the_cache_folder(own, xdg, expected, monkeypatch):
    for name, value in {"HOME": "/me", "HYPERLAUNCH_CACHE": own, "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, value)
    assert cache_folder("data") == Path(expected, "data")


def test_the_local_cache_is_in_the_temporary_folder_and_private(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = local_cache_folder("triton").parent
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    with pytest.raises(InputError, match="Another user can write"):
        local_cache_folder("triton")
