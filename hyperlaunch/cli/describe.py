"""`--help`, `--cfg` and `hyperlaunch keys`."""

import shutil
import textwrap

from hyperlaunch.cli.commands import CFG_FLAGS, COMMANDS, Parser
from hyperlaunch.cli.sweep import SWEEP_FLAGS, combinations
from hyperlaunch.config.compose import compose, compose_sweep
from hyperlaunch.config.places import choice_files, recipe_files
from hyperlaunch.config.reference import default_text
from hyperlaunch.config.schema.table import GROUPS, KEYS
from hyperlaunch.config.stored import as_recipe, run_to_evaluate
from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError, did_you_mean

_COLUMN = 40


def overview() -> str:
    """One screen."""
    return "\n".join(
        [
            "usage: hyperlaunch [COMMAND] [+recipe=NAME] [key=value ...]",
            "Train a plain PyTorch model on any parallel layout. Try: hyperlaunch +recipe=tiny",
            "",
            "commands (`hyperlaunch COMMAND --help` has their arguments):",
            *(f"  {name:<12}{command.help}" for name, command in COMMANDS.items()),
            "",
            "flags:",
            "  --cfg [job] [--resolve]  Print the config. --resolve also shows text from ${oc.env}.",
            "  --config-dir DIR         Look for recipes and choices in DIR, ahead of ./configs.",
            "  --config-name NAME       Start from the recipe NAME, as +recipe=NAME does.",
            "  -m, --multirun           Train once for each combination: -m optimizer.lr=1e-3,3e-3",
            "  -h, --help; --version",
        ]
    )


def list_keys(args: list[str]) -> int:
    parser = Parser("keys")
    parser.add_argument("WORD", nargs="?", default="", help="list only what has this in its name or its help")
    word = parser.parse(args).WORD.lower()
    choices = {"+recipe": list(recipe_files())} | {group: list(choice_files(group)) for group in GROUPS}
    rows = [(f"{name}=", f"{', '.join(names)}, or a file.") for name, names in choices.items() if names]
    for name, key in KEYS.items():
        values = f" One of {', '.join(key.choices)}." if key.choices else ""
        rows.append((f"{name}={default_text(key)}", key.help + values))
    found = [row for row in rows if word in " ".join(row).lower()]
    if not found:
        raise InputError(f"No key has {shown(word)} in its name or its help.{did_you_mean(word, KEYS)}")
    print("\n".join(_row(*row) for row in found))
    return 0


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
    print("---\n".join(as_recipe(run, "--resolve" in args) for run in runs), end="")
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


def _row(left: str, right: str) -> str:
    width, indent = max(shutil.get_terminal_size((120, 0)).columns, 2 * _COLUMN), " " * _COLUMN
    text = textwrap.fill(right, width, initial_indent=indent, subsequent_indent=indent)
    left = f"  {left}"
    return f"{left}\n{text}" if len(left) > _COLUMN - 2 else left + text[len(left) :]
