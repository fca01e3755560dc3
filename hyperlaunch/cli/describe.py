"""`--help` and `--cfg`."""

import shutil
import textwrap

from hyperlaunch.cli.commands import CFG_FLAGS, COMMANDS, Parser
from hyperlaunch.cli.results import run_to_evaluate
from hyperlaunch.cli.sweep import SWEEP_FLAGS, combinations
from hyperlaunch.config.compose import compose, compose_sweep
from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.places import choice_files, recipe_files
from hyperlaunch.config.reference import default_text
from hyperlaunch.config.schema.model import SHAPE_KEYS
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.table import GROUPS, KEYS, run_to_tree
from hyperlaunch.config.yaml_file import dump_yaml
from hyperlaunch.errors import InputError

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
        _row(
            "--cfg [job] [--resolve]", "Print the config as YAML. --resolve also shows text from ${oc.env}."
        ),
        _row("--config-dir DIR", "Look for recipes and choices in DIR first. ./configs is always searched."),
        _row("--config-name NAME", "Start from the recipe NAME, as +recipe=NAME does."),
        _row("-m, --multirun", "Train once for each combination of values: -m optimizer.lr=1e-3,3e-3"),
        _row("-h, --help", "List the commands and every key, or one command's arguments."),
        _row("--version", "Print the version."),
        "",
        "choices, each by name or as the path of a YAML file:",
        _row("+recipe=", ", ".join(recipe_files())),
        *(_row(f"{group}=", ", ".join(names)) for group in GROUPS if (names := choice_files(group))),
    ]
    if with_keys:
        lines += ["", "keys, with their defaults:"]
        for name, key in KEYS.items():
            choices = f" One of {', '.join(key.choices)}." if key.choices else ""
            lines.append(_row(f"{name}={default_text(key)}", key.help + choices))
    return "\n".join(lines)


def print_config(command: str, args: list[str]) -> int:
    """Print what the command would run, as YAML that is itself a recipe."""
    parser = Parser(command)
    if command == "eval":
        parser.add_argument("RUN_DIR")
        parser.add_argument("--step")
    if command == "train":
        parser.add_argument(*SWEEP_FLAGS, action="store_true")
    words = _without_cfg_flags(args)
    given = parser.parse(words[1:] if (command, *words[:1]) == ("data", "show") else words)
    if command == "eval":
        runs = [run_to_evaluate(given.RUN_DIR, given.overrides)]
    elif command == "train" and given.multirun:
        runs = list(compose_sweep(combinations(given.overrides)))
    else:
        runs = [compose(given.overrides)]
    print("---\n".join(_as_recipe(run, "--resolve" in args) for run in runs), end="")
    return 0


def _without_cfg_flags(args: list[str]) -> list[str]:
    """argparse would take any word after `--cfg` for its argument, which is optional here."""
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--cfg=") else [arg])]
    if not set(words) & set(CFG_FLAGS):
        raise InputError("--resolve goes with --cfg, which prints the config. Add --cfg, or remove it.")
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        if before in CFG_FLAGS and word in ("hydra", "all"):
            raise InputError(f"--cfg {word}: a run has no config of Hydra's own to print. Use --cfg job.")
        if word not in (*CFG_FLAGS, "--resolve") and not (before in CFG_FLAGS and word == "job"):
            kept.append(word)
    return kept


def _as_recipe(run: Run, with_secrets: bool) -> str:
    tree = run_to_tree(run) if with_secrets else written_tree(run, paths_too=False)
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
