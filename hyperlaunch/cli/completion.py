"""Shell completion. The shell calls `hyperlaunch completion --word`, with the line in `COMP_LINE`."""

import os
import re

from hyperlaunch.cli.commands import COMMANDS, Parser
from hyperlaunch.config.places import choice_files, recipe_files
from hyperlaunch.config.schema.table import GROUPS, KEYS
from hyperlaunch.config.values import SwitchOrAuto, without_none

# With no candidate, `-o default` completes file names. bash breaks words at `=` and zsh does not.
_COMPLETE = "complete -o nospace -o default -C 'hyperlaunch completion --word {}' hyperlaunch"
_SCRIPTS = {
    "bash": _COMPLETE.format("bash"),
    "zsh": "autoload -U +X bashcompinit && bashcompinit\n" + _COMPLETE.format("zsh"),
}


def main(args: list[str]) -> int:
    if args[:1] != ["--word"]:
        parser = Parser("completion")
        parser.add_argument("shell", choices=list(_SCRIPTS))
        print(_SCRIPTS[parser.parse(args).shell])
        return 0
    line = os.environ.get("COMP_LINE", "")
    line = line[: int(os.environ.get("COMP_POINT") or len(line))]
    for word in candidates(line):
        if args[1:2] == ["zsh"]:
            print(word)
        else:
            print(word if word.endswith("=") else f"{word.rpartition('=')[2]} ")
    return 0


def candidates(line: str) -> list[str]:
    """The whole words that could replace the last, unfinished word of the line."""
    *before, word = re.split(r"\s+", line.lstrip())
    command = before[1] if before[1:2] and before[1] in COMMANDS else "train"
    usage = COMMANDS[command].usage
    name, equals, _ = word.partition("=")
    if equals:
        options = [f"{name}={value}" for value in _values(name.lstrip("+"))]
    elif word.startswith("-"):
        shared = ["--cfg", "--resolve", "--config-dir", "--config-name"] if "OVERRIDES" in usage else []
        options = [*re.findall(r"(?<=\[)-[-a-z]+", usage), "--help", *shared]
    elif len(before) == 2 and command in ("data", "init", "completion", "eval"):
        options = {"data": ["show"], "init": [*recipe_files()], "completion": [*_SCRIPTS]}.get(command, [])
    else:
        keys = [f"{name}=" for name in ("+recipe", "recipe", *GROUPS, *KEYS)] if "OVERRIDES" in usage else []
        options = [*COMMANDS, *keys] if len(before) == 1 else keys
    return [option for option in options if option.startswith(word)]


def _values(name: str) -> list[str]:
    if name == "recipe" or name in GROUPS:
        # A name that the shell would read as syntax is not offered.
        names = recipe_files() if name == "recipe" else choice_files(name)
        return [option for option in names if re.fullmatch(r"[\w.-]+", option)]
    if name not in KEYS:
        return []
    if KEYS[name].kind == SwitchOrAuto:
        return ["true", "false", "auto"]
    return ["true", "false"] if without_none(KEYS[name].kind) is bool else list(KEYS[name].choices)
