"""Which rewards a run has, and what each is asked about a group.

A function is called once for each group, so a failure has one record, and no layout changes a call.
"""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.corpus.prompt_passages import ANSWER
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.user_code.targets import import_target

REWARD_MODEL = "reward_model"
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class Reward:
    name: str  # in the logs: the last part of `target`, unless another has the same
    target: str
    weight: float
    arguments: Mapping[str, Any] = field(default_factory=dict)


def rewards_of(config: ObjectiveConfig) -> list[Reward]:
    """The functions, and then the reward model. It imports nothing."""
    targets = [*config.rewards, *([REWARD_MODEL] if config.reward_model else [])]
    if twice := [target for target in targets if targets.count(target) > 1]:
        raise InputError(f"objective.rewards names {twice[0]} twice. Use objective.reward_weights instead.")
    weights = config.reward_weights or (1.0,) * len(targets)
    if len(weights) != len(targets):
        counted = (
            "objective.rewards and objective.reward_model" if config.reward_model else "objective.rewards"
        )
        raise InputError(
            f"objective.reward_weights has {len(weights)} entries, for {len(targets)} in {counted}. Give one "
            "weight for each, or none."
        )
    short = [target.replace(":", ".").rpartition(".")[2] for target in targets]
    names = [name if short.count(name) == 1 else target for name, target in zip(short, targets, strict=True)]
    arguments = _arguments_by_function(config.reward_args, names[: len(config.rewards)])
    return [
        Reward(name, target, weight, arguments.get(name, {}))
        for name, target, weight in zip(names, targets, weights, strict=True)
    ]


def _arguments_by_function(given: Mapping[str, Any], functions: Sequence[str]) -> dict[str, dict[str, Any]]:
    """A recipe nests them, and an override names one as `FUNCTION.ARGUMENT`."""
    found: dict[str, dict[str, Any]] = {name: {} for name in functions}
    for key, value in sorted(given.items()):  # So an override comes after its function's entry.
        name, _, argument = key.rpartition(".")
        if key in found and isinstance(value, Mapping):
            found[key] |= value
        elif name in found:
            found[name][argument] = value
        else:
            raise InputError(
                f"objective.reward_args.{key} names no argument of a function in objective.rewards."
                f"{did_you_mean(name or key, set(functions) - {key})} Write it as in "
                "objective.reward_args.matches_pattern.pattern=TEXT."
            )
    return found


def import_reward(reward: Reward, search_path: Sequence[str]) -> Callable[..., Any]:
    """The function, if it can be called with its arguments. A shipped one checks their values too."""
    given = f"objective.rewards={reward.target}"
    function = import_target("objective.rewards", reward.target, search_path)
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"{given} is not a function. Name one such as `def f(completions, **kwargs)`.")
    try:
        signature = inspect.signature(function)
        signature.bind_partial(**reward.arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"{given} does not take objective.reward_args.{reward.name}: {error}.") from None
    if check := getattr(function, "check_setup", None):
        check(**reward.arguments)
    return function


def check_reward_columns(
    reward: Reward, function: Callable[..., Any], columns: Collection[str], source: str, has_environment: bool
) -> None:
    known = [*_ALWAYS_GIVEN, *reward.arguments, *(["environments"] if has_environment else [])]
    check_columns(f"objective.rewards={reward.target}", function, known, columns, source)


def check_columns(
    given: str, function: Callable[..., Any], known: Collection[str], columns: Collection[str], source: str
) -> None:
    """Refuse a function with a parameter that is neither `known` nor a column."""
    for name, parameter in inspect.signature(function).parameters.items():
        is_gathering = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_gathering or parameter.default is not parameter.empty:
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InputError(f"{given} takes {name} by position only, and gets all by name. Remove the /.")
        if name not in known and name not in columns:
            fix = "Name yours with data.fields.completion=NAME" if name == ANSWER else "Add it, or rename it"
            listed = ", ".join(ascii(column)[1:-1] for column in list(columns)[:12]) or "no other"
            raise InputError(
                f"{given} needs the column {name}, and no record of {source} has it; beside the prompt they "
                f"have {listed}.{did_you_mean(name, [*known, *columns])} {fix}."
            )


def weighted_sum(values: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    """None if no function has a verdict."""
    terms = [weights[name] * value for name, value in values.items() if value is not None]
    return math.fsum(terms) if terms or not values else None
