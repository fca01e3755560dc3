import sys

import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.user_code.targets import import_target


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_a_class_comes_from_the_first_folder_that_has_it(write, tmp_path):
    write("from own_width import WIDTH\nclass Net:\n    width = WIDTH\n", "a/own_net.py")
    write("WIDTH = 3\n", "a/own_width.py")
    write("class Net:\n    width = 4\n", "b/own_net.py")
    write("class Net:\n    width = 5\n", "b/own_package/inner.py")
    folders = [tmp_path / "a", tmp_path / "b"]
    assert import_target("model._target_", "own_net.Net", folders).width == 3
    assert import_target("model._target_", "own_package.inner:Net", folders).width == 5
    assert import_target("model._target_", "os.path.join", folders)("a", "b") == "a/b"
    assert sys.path[-2:] == list(map(str, folders))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "Net", "is not a dotted name"),
        ("", "own_net.py:Net", "is not a dotted name"),
        ("", "own_other.Net", "there is no module own_other. Put own_other.py in"),
        ("class Net: ...", "own_net.Nett", "own_net has no Nett. Did you mean Net?"),
        ("\nclass Net(:", "own_net.Net", "own_net.py:2: invalid syntax"),
        ("\n\nimport own_missing", "own_net.Net", "own_net.py:3: ModuleNotFoundError"),
        ("\n1 / 0", "own_net.Net", "own_net.py:2: ZeroDivisionError"),
        ("import sys\nsys.exit()", "own_net.Net", "own_net.py:2: it exits when imported"),
        (
            "def __getattr__(name):\n    return getattr(object, name) if '_' in name else 1 / 0",
            "own_net.Net",
            "py:2: Zero",
        ),
        ("", "random.Net", "Python already has a module called random. Rename"),
    ],
)
def test_a_target_that_cannot_be_imported_is_explained(source, target, message, write, tmp_path):
    write(source, "own_net.py")
    write("", "random.py")
    with pytest.raises(InputError) as refusal:
        import_target("model._target_", target, [tmp_path])
    assert str(refusal.value).startswith(f"model._target_={target}")
    assert message in str(refusal.value)
