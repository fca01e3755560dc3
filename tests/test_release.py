"""Hold every release to the commands, keys and names of the earlier ones.

To add what is new to the list, run `python -m tests.test_release`. It never removes a line.
"""

import re
from pathlib import Path

import hyperlaunch
from hyperlaunch.cli.commands import COMMANDS
from hyperlaunch.cli.describe import overview
from hyperlaunch.config.places import group_files, shipped, yaml_files
from hyperlaunch.config.reference import default_text
from hyperlaunch.config.schema.pass_config import OPTIONAL_PASSES
from hyperlaunch.config.schema.table import GROUPS, KEYS

RELEASED = Path(__file__).with_name("released.txt")
FLAG = re.compile(r"(?<![\w-])--?[a-z]+")


def current():
    flags = overview(with_keys=False).partition("\nflags:")[2].partition("\n\n")[0]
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


def test_nothing_released_is_gone_and_no_default_has_changed():
    assert sorted(released() - current()) == []


def test_what_is_new_is_on_the_list():
    assert sorted(current() - released()) == [], "Run: python -m tests.test_release"


def test_the_public_names_import():
    assert [getattr(hyperlaunch, name).__name__ for name in hyperlaunch.__all__] == hyperlaunch.__all__


if __name__ == "__main__":
    RELEASED.touch()
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | current())))
