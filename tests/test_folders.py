from pathlib import Path

import pytest

from hyperlaunch.folders import cache_folder


@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [("", "", "/me/.cache/hyperlaunch"), ("", "/xdg", "/xdg/hyperlaunch"), ("~/mine", "/xdg", "/me/mine")],
)
def test_the_cache_folder(own, xdg, expected, monkeypatch):
    for name, value in {"HOME": "/me", "HYPERLAUNCH_CACHE": own, "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, value)
    assert cache_folder("data") == Path(expected, "data")
