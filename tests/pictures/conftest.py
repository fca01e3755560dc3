import pytest

from tests.pictures.families import save_family


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Takes a family's name, and gives the folder of its tiny model."""
    root = tmp_path_factory.mktemp("families")
    return lambda family: root / family if (root / family).exists() else save_family(family, root / family)
