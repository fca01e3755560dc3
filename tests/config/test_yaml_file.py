import codecs
import time

import pytest
import yaml

from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.table import run_from_tree, run_to_tree
from hyperlaunch.config.yaml_file import MAX_BYTES
from hyperlaunch.errors import InputError

CLEAN = """\
# café
run:
  dir: out
train:
  steps: 10
optimizer:
  lr: 0.00002
fsdp:
  reshard_after_forward: true
overlap:
  enabled: false
"""
BOMB = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{new}: &{new} [{','.join([f'*{old}'] * 9)}]\n" for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)
SAVED_AS = {
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "mark and header": codecs.BOM_UTF8 + b"# @package _global_\n" + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "no final newline": CLEAN.strip(),
    "document marks": f"---\n{CLEAN}---\n",
    "exponent": CLEAN.replace("0.00002", "2e-5"),
    "yes and off": CLEAN.replace("true", "yes").replace("false", "off"),
    "capitals": CLEAN.replace("true", "ON").replace("false", "No"),
    "leading zero": CLEAN.replace("10", "010"),
    "whole number as a float": CLEAN.replace("10", "1e1"),
    "quotes": CLEAN.replace("10", "'10'").replace("false", '"false"'),
    "dotted keys": CLEAN.replace(":\n  ", "."),
    "an empty section": CLEAN + "pp:\n",
    "merge key": CLEAN.replace("  steps: 10", "  <<: {steps: 3}\n  steps: 10"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_recipe_means_the_same_however_it_is_saved(form, write, tmp_path):
    run = compose([write(SAVED_AS[form])])
    clean = yaml.safe_load(CLEAN) | {"run": {"dir": str(tmp_path / "out")}}
    assert run == run_from_tree(clean, search_path=(str(tmp_path),))


@pytest.mark.parametrize("name", ["a.yml", "a.YAML", "a.Yml", "sub dir/a=b,[é].yaml", "recipes/a.YML"])
def test_any_extension_and_name(name, write, tmp_path):
    clean = CLEAN.replace("out", str(tmp_path))
    assert run_to_tree(compose([write(clean, name)])) == run_to_tree(compose([write(clean)]))


def test_text_is_typed_by_its_key(write):
    recipe = """
log: {wandb_project: no}
launch: {nnodes: 1:4}
model:
  _target_: my.Net
  args: {a: off, b: "off", c: 2e-5, d: 010, e: [1, x, ~], f: {g: 1.0}}
"""
    run = compose([write(recipe)])
    assert (run.log.wandb_project, run.launch.nnodes) == ("no", "1:4")
    assert run.model.args == {
        "a": False,
        "b": "off",
        "c": 2e-5,
        "d": 10,
        "e": [1, "x", None],
        "f": {"g": 1.0},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n\tsteps: 1\n", "my.yaml:2: YAML does not allow a tab"),
        ("train:\n  steps: 1\n  seq_len: 8\n  steps: 2\n", "my.yaml:4: duplicate key steps, also on line 2"),
        ("train:\n  steps: 1\ntrain.steps: 2\n", "my.yaml:3: duplicate key train.steps, also on line 2"),
        ("train:\n  steps: 1\n seq_len: 8\n", "my.yaml:3: broken YAML"),
        ("train:\n  steps: 1\n  seq_len 8\npp: {}\n", "my.yaml:3: broken YAML"),
        ("pp:\n  cuts: [a, b\n", "from line 2"),
        ("data:\n  path: *.txt\n", "my.yaml:2: broken YAML"),
        ("pp: {}\n---\ntp: {}\n", "my.yaml:3: a second YAML document"),
        ("- a\n", "my.yaml:1: expected `key: value`"),
        ("# nothing\n", "my.yaml is empty"),
        ("pp: !!python/object:os.system {}\n", "my.yaml:1: the tag"),
        ("pp: &a [*a]\n", "my.yaml:1: *a names no finished anchor"),
        ("pp: {}\n[a]: 1\n", "my.yaml:2: a key must be plain text"),
        ("pp: {}\n\x07\n", "my.yaml:2: a control character"),
        ('precision: "\\UFFFFFFFF"\n', "escape names no character"),
        (b"pp: {}\nrun: {dir: caf\xe9}\n", "my.yaml:2: this is not UTF-8 text"),
        ("#" * (MAX_BYTES + 1), "larger than the limit of 64 KiB"),
        ("a: " + "[" * 30000, "deeper than the limit of 16"),
        ("a: &a [[[[[[[[[[x]]]]]]]]]]\nb: [[[[[[[[[[*a]]]]]]]]]]\n", "my.yaml:2: nested deeper"),
        (BOMB, "my.yaml:4: more than the limit of 2000 values"),
        (f"data.path: [&a {'x' * 50000}{', *a' * 1900}]", "my.yaml:1: aliases expand to more than the limit"),
        ("pp:\n  cuts: [" + "a," * 30000 + "]", "more than the limit of 2000 values"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_broken_file_is_refused_with_its_line(content, message, write):
    started = time.thread_time()  # Not the clock, which a busy machine would stretch.
    with pytest.raises(InputError) as refusal:
        compose([write(content)])
    assert time.thread_time() - started < 2
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)
