"""`--help` and `--cfg`."""

import shutil
import textwrap

from hyperlaunch.cli.commands import COMMANDS, Parser
from hyperlaunch.cli.results import run_to_evaluate
from hyperlaunch.cli.sweep import SWEEP_FLAGS, combinations
from hyperlaunch.config.compose import compose
from hyperlaunch.config.model import SHAPE_KEYS
from hyperlaunch.config.places import group_files, recipe_files
from hyperlaunch.config.reference import default_text
from hyperlaunch.config.run import Run
from hyperlaunch.config.schema import GROUPS, KEYS, run_to_tree
from hyperlaunch.config.yaml_file import dump_yaml

_COLUMN = 40


def overview(with_keys: bool) -> str:
    lines = [
        "usage: hyperlaunch [COMMAND] [+recipe=NAME] [key=value ...]",
        "",
        "Train a plain PyTorch model on any parallel layout. Try: hyperlaunch +recipe=tiny",
        "",
        "commands:",
        *(_row(f"{name} {command.usage}", command.help) for name, command in COMMANDS.items()),
        "",
        "flags:",
        _row("--cfg", "Print the resolved config as YAML, and stop."),
        _row("-m, --multirun", "Train once for each combination of values: -m optimizer.lr=1e-3,3e-3"),
        _row("-h, --help", "List the commands and every key, or one command's arguments."),
        _row("--version", "Print the version."),
        "",
        "choices, each by name or as the path of a YAML file:",
        _row("+recipe=", ", ".join(recipe_files())),
        *(_row(f"{group}=", ", ".join(names)) for group in GROUPS if (names := group_files(group))),
    ]
    if with_keys:
        lines += ["", "keys, with their defaults:"]
        for name, key in KEYS.items():
            choices = f" One of {', '.join(key.choices)}." if key.choices else ""
            lines.append(_row(f"{name}={default_text(key)}", key.help + choices))
    return "\n".join(lines)


def print_config(command: str, args: list[str]) -> int:
    """Print what the command would run, as YAML that is itself a recipe."""
    # Hydra's users write `--cfg job`.
    words = [arg for before, arg in zip(["", *args], args, strict=False) if (before, arg) != ("--cfg", "job")]
    words = [word for word in words if word != "--cfg"]
    if command == "eval":
        if not words:
            Parser("eval").error("the following arguments are required: RUN_DIR")
        runs = [run_to_evaluate(words[0], words[1:])]
    elif command == "train" and set(words) & set(SWEEP_FLAGS):
        runs = [compose(overrides) for overrides in combinations([w for w in words if w not in SWEEP_FLAGS])]
    else:
        runs = [compose(words[1:] if (command, *words[:1]) == ("data", "show") else words)]
    print("---\n".join(map(_as_recipe, runs)), end="")
    return 0


def _as_recipe(run: Run) -> str:
    tree = run_to_tree(run)
    if run.dir_is_generated:
        tree["run"]["dir"] = None
    if not run.model.is_builtin:
        tree["model"] = {name: value for name, value in tree["model"].items() if name not in SHAPE_KEYS}
    return dump_yaml(tree)


def _row(left: str, right: str) -> str:
    width, indent = max(shutil.get_terminal_size((120, 0)).columns, 2 * _COLUMN), " " * _COLUMN
    text = textwrap.fill(right, width, initial_indent=indent, subsequent_indent=indent)
    left = f"  {left}"
    return f"{left}\n{text}" if len(left) > _COLUMN - 2 else left + text[len(left) :]
