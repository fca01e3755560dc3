"""Have Hydra list the values that an override sweeps over."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from hyperlaunch.config.overrides import MaskedValue, hydra_parser, split_override
from hyperlaunch.config.places import choice_files, is_group, recipe_files
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.config.settings import RUN_DIR_KEYS, VARS
from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError

MAX_RUNS = 256


def sweep_values(override: str, config_dirs: Sequence[Path] = ()) -> list[str]:
    """`lr=1,2` as `lr=1` and `lr=2`, and likewise for `range()`, `choice()` and `glob()`.

    An override that is no sweep comes back as it is. A path that exists is never a sweep.
    """
    name, text = split_override(override)
    if name in RUN_DIR_KEYS or os.path.exists(os.path.expanduser(text)):
        return [override]
    function = re.fullmatch(r"(\w+)\s*\(.*\)", text)
    if function and function[1] in hydra_parser().functions.functions:
        values = _function_values(name, text, config_dirs)
    else:
        values = _listed_values(name, text) if "," in text else []
    if not values:
        return [override]
    key = override.partition("=")[0] if name.startswith(f"{VARS}.") else name  # `+` declares a new value.
    return [f"{key}={value}" for value in values]


def _listed_values(name: str, text: str) -> list[str]:
    """The values between the outer commas, as they were typed. Empty if there is no outer comma."""
    masked = MaskedValue(name, text)
    override = masked.parse()
    if not override.is_sweep_override():
        return []
    return [masked.typed(value) for value in override.sweep_string_iterator()]


def _function_values(name: str, text: str, config_dirs: Sequence[Path]) -> list[str]:
    from hydra.core.override_parser.types import Glob, RangeSweep, Transformer
    from hydra.errors import HydraException

    given = f"{name}={shown(text)}"
    try:
        override = hydra_parser().parse_override(f"key={text}")
        sweep = override.value()
        values: Iterable[Any]
        if isinstance(sweep, Glob):
            values = sweep.filter(_options(name, config_dirs))
        elif override.is_interval_sweep():
            raise InputError(f"{given} has no list of values. Use range(START,STOP,STEP) or choice(A,B).")
        elif isinstance(sweep, RangeSweep) and len(list(islice(sweep.range(), MAX_RUNS + 1))) > MAX_RUNS:
            raise InputError(f"{given} has too many values: the limit is {MAX_RUNS} runs. Split it.")
        elif override.is_sweep_override():
            values = override.sweep_iterator(Transformer.encode)
        else:
            values = [override.get_value_element_as_str()]
    except (HydraException, ArithmeticError, RecursionError, ValueError) as error:
        problem = shown(str(error).partition("\n")[0])
        raise InputError(
            f"{given} is no sweep that Hydra can read: {problem}. Write it as range(1,5), choice(a,'b=c') "
            "or glob(llama*)."
        ) from None
    if not (texts := [str(value) for value in values]):
        raise InputError(f"{given} gives no values, so nothing would run. Widen it.")
    return texts


def _options(name: str, config_dirs: Sequence[Path]) -> list[str]:
    if name == "recipe":
        return list(recipe_files(config_dirs))
    if name in KEYS and KEYS[name].choices:
        return list(KEYS[name].choices)
    if not is_group(name, config_dirs):
        raise InputError(f"glob() picks among names, and {shown(name)} has none. List its values: a,b.")
    return list(choice_files(name, config_dirs))
