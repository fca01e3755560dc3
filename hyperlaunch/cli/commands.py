"""The table of commands. Help, completion and dispatch are all made from it."""

import argparse
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from hyperlaunch.config.other_tools import suggestion
from hyperlaunch.config.places import yaml_files
from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError
from hyperlaunch.machine.folders import refuse_url
from hyperlaunch.machine.urls import Url, is_url, place_of

CFG_FLAGS = ("--cfg", "-c")
CONFIG_DIR_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
CONFIG_NAME_FLAGS = ("--config-name", "-cn")
_PATH_WORDS = ("FILE", "DIR", "FOLDER")


@dataclass(frozen=True)
class Command:
    """`entry` names a function of hyperlaunch.cli that takes the arguments and gives the exit status."""

    entry: str
    usage: str
    help: str


COMMANDS = {
    "train": Command("train:main", "OVERRIDES [-m]", "Train, or resume. The default command. -m sweeps."),
    "plan": Command(
        "plan:main",
        "OVERRIDES [--json] [--html FILE] [--dump DIR] [--search]",
        "Estimate memory, communication and time, with no device.",
    ),
    "verify": Command("verify:main", "OVERRIDES", "Compare loss and gradients with one plain process."),
    "eval": Command(
        "results:evaluate", "RUN_DIR [OVERRIDES] [--step best|N]", "Give a checkpoint's loss and perplexity."
    ),
    "export": Command(
        "results:export",
        "RUN_DIR OUT_DIR [--adapter] [--step best|N] [--dtype fp32|bf16|fp16] [--base FOLDER] "
        "[--original-base] [--no-check] [--no-average] [--push OWNER/NAME] [--public]",
        "Write a checkpoint as a Hugging Face model or a PEFT adapter.",
    ),
    "compare": Command(
        "compare:main", "RUN_DIR... [--html FILE]", "Show how runs differ: keys, results and curves."
    ),
    "chat": Command(
        "chat:main",
        "RUN_DIR [--step best|N] [--system TEXT] [--raw] [--temperature T] [--max-new-tokens N]",
        "Talk to a run's model, or have it continue a text.",
    ),
    "data": Command("data:main", "show OVERRIDES [--count N]", "Print samples as the model sees them."),
    "recipes": Command("recipes:list_recipes", "", "List the recipes."),
    "keys": Command("describe:list_keys", "[WORD]", "List the keys, with their defaults."),
    "init": Command(
        "recipes:init",
        "[NAME] [FILE] [--from AXOLOTL_FILE] [--gpus N]",
        "Copy a recipe out to edit, or translate one of axolotl.",
    ),
    "schema": Command(
        "recipes:schema", "[--markdown]", "Print a recipe's JSON Schema, or the key reference."
    ),
    "compose": Command("cluster:compose_file", "OVERRIDES", "Print a Docker Compose file."),
    "slurm": Command("cluster:slurm", "OVERRIDES", "Print a Slurm batch script."),
    "kubernetes": Command(
        "cluster:kubernetes",
        "OVERRIDES [--image IMAGE] [--volume CLAIM:PATH] [--secret NAME] [--service-account NAME]",
        "Print a Kubernetes manifest.",
    ),
    "doctor": Command(
        "cluster:doctor",
        "[--measure FILE]",
        "Check devices, compiler, shared memory and network, or measure them.",
    ),
    "completion": Command("completion:main", "bash|zsh", "Print a script that completes commands and keys."),
}


class Parser(argparse.ArgumentParser):
    """Reads one command's arguments, and refuses bad ones as every other input is refused."""

    def __init__(self, name: str) -> None:
        command = COMMANDS[name]
        usage = f"hyperlaunch {name} {command.usage}".strip()
        super().__init__(f"hyperlaunch {name}", usage, command.help, allow_abbrev=False)
        if "OVERRIDES" in command.usage:
            self.epilog = "OVERRIDES are +recipe=NAME and key=value. `hyperlaunch keys` lists the keys."

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """An argument that the usage calls a file or a folder is a local path. A run may be in a bucket."""
        if names[0] == "RUN_DIR":
            options.setdefault("type", _run_dir)
        elif names[0] not in CONFIG_DIR_FLAGS and options.get("metavar", names[0]).endswith(_PATH_WORDS):
            options.setdefault("type", partial(_local_path, names[0]))
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        flag = re.match(r"unrecognized arguments: --([\w.-]+)", message)
        hint = suggestion(flag[1].replace("-", "_")) if flag and "OVERRIDES" in str(self.usage) else ""
        raise InputError(f"{message}.{hint} Usage: {self.usage}")

    def parse(self, args: list[str]) -> argparse.Namespace:
        """Flags may stand anywhere. Overrides follow the command's own arguments.

        Hydra's flags become overrides, so that they reach every place that the overrides are passed on to.
        """
        if "OVERRIDES" not in str(self.usage):
            return self.parse_intermixed_args(args)
        self.add_argument("overrides", nargs="*", default=[], help=argparse.SUPPRESS)
        self.add_argument(
            *CONFIG_DIR_FLAGS, action="append", default=[], metavar="DIR", help="a folder of your own configs"
        )
        self.add_argument(
            *CONFIG_NAME_FLAGS, action="append", default=[], metavar="NAME", help="the recipe to start from"
        )
        given = self.parse_intermixed_args(args)
        folders = [f"hydra.searchpath={folder}" for folder in given.config_dir]
        given.overrides = [*folders, *(f"+recipe={name}" for name in given.config_name), *given.overrides]
        names_recipe = any(override.lstrip("+").startswith("recipe=") for override in given.overrides)
        if not names_recipe and "RUN_DIR" not in str(self.usage):
            _refuse_unread_config(given.config_dir)
        return given


def _run_dir(text: str) -> str:
    if not is_url(text):
        return text
    if isinstance(place := place_of(text, "RUN_DIR "), Url):
        place.check()
    return str(place)


def _local_path(argument: str, text: str) -> str:
    refuse_url(f"{argument} ", text)
    return text


def _refuse_unread_config(config_dirs: list[str]) -> None:
    """Most Hydra programs start from `config.yaml`. This one starts from the defaults."""
    for folder in config_dirs:
        if file := yaml_files(Path(folder)).get("config"):
            raise InputError(
                f"{shown(file)} would not be read, because no recipe is named. Add --config-name config, "
                "or name another recipe."
            )
