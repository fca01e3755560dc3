"""What an earlier manual offered still works, unless the changelog has the step that upgrades it.

released.txt lists the commands, flags, keys, values and Python names. `python -m tests.test_release` adds the
new ones, and removes only those that the newest release's steps name in backticks.
"""

import re
from pathlib import Path

import pytest

import hyperlaunch
from hyperlaunch.cli.commands import COMMANDS
from hyperlaunch.cli.describe import overview
from hyperlaunch.config.places import group_files, shipped, yaml_files
from hyperlaunch.config.reference import default_text
from hyperlaunch.config.schema.pass_config import OPTIONAL_PASSES
from hyperlaunch.config.schema.table import GROUPS, KEYS

RELEASED = Path(__file__).with_name("released.txt")
CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")


def current():
    flags = overview().partition("\nflags:")[2].partition("\n\n")[0]
    return {
        *(f"command {name}" for name in COMMANDS),
        *(
            f"flag {name} {flag}"
            for name, command in COMMANDS.items()
            for flag in FLAG.findall(command.usage)
        ),
        *(f"flag {flag}" for flag in FLAG.findall(flags)),
        *(f"key {name}={default_text(key)}" for name, key in KEYS.items()),
        *(f"value {name}={choice}" for name, key in KEYS.items() for choice in key.choices),
        *(f"value passes.disable={name}" for name in OPTIONAL_PASSES),
        *(f"value {group}={name}" for group in GROUPS for name in group_files(group)),
        *(f"value recipe={name}" for name in yaml_files(shipped("recipes"))),
        *(f"python {name}" for name in hyperlaunch.__all__),
    }


def released():
    return set(RELEASED.read_text().splitlines())


def names_in_upgrade_steps(changelog):
    """Those in the first column of the newest release's tables. An older step excuses no new change."""
    newest = changelog.split("\n## ")[1]
    changes = " ".join(re.findall(r"^\|(.*?) \|", newest, re.M))
    return {word for quoted in re.findall(r"`(.*?)`", changes) for word in quoted.split()}


def unexplained(lines, changelog):
    """A default may be named by its key alone. A value that is gone needs its key too."""
    names = names_in_upgrade_steps(changelog)

    def is_named(line):
        kind, rest = line.split(" ", 1)
        return (rest.partition("=")[0] if kind == "key" else rest.split()[-1]) in names

    return {line for line in lines if not is_named(line)}


def test_what_is_gone_or_has_another_default_has_its_upgrade_step():
    assert sorted(unexplained(released() - current(), CHANGELOG.read_text())) == []


@pytest.mark.parametrize(
    ("line", "is_explained"),
    [
        ("key log.every=10", True),
        ("value cp.mode=ring", True),
        ("flag export --dtype", True),
        ("value cp.mode=gather", False),
        ("key log.tensorboard=false", False),
        ("key train.steps=80", False),
        ("command chat", False),
    ],
)
def test_only_a_step_of_the_newest_release_explains_a_change(line, is_explained):
    newest = "| `log.every`, `cp.mode=ring` and `export --dtype` | Set `train.steps`. |\n| chat | Nothing. |"
    changelog = f"# Changelog\n\n## 2\n\n{newest}\n\n## 1\n\n| `log.tensorboard` | Nothing. |\n"
    assert (not unexplained({line}, changelog)) == is_explained


def test_what_is_new_is_on_the_list():
    assert sorted(current() - released()) == [], "Run: python -m tests.test_release"


def test_the_public_names_import():
    assert [getattr(hyperlaunch, name).__name__ for name in hyperlaunch.__all__] == hyperlaunch.__all__


if __name__ == "__main__":
    kept = current() | unexplained(released(), CHANGELOG.read_text())
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(kept)))
