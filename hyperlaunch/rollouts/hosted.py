"""The user's rewards and environments inside the worker. What they return is checked here, and made plain."""

import inspect
import json
import math
import numbers
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from hyperlaunch.rollouts.worker import BadResult, message_of, what_it_raised
from hyperlaunch.user_code.targets import import_target

_LARGEST_REWARD = 1e30  # Its square, in a deviation, and fp32 must hold what follows from it.
_ROLES = ("user", "tool", "system")


class Scores(NamedTuple):
    """What one function says of one group."""

    values: list[float | None]
    logged: dict[str, list[Any]]
    metrics: dict[str, float]


class ToolResult(NamedTuple):
    text: str  # for the model
    is_error: bool = False
    raised: str = ""  # what the tool raised and where, for the user

    @classmethod
    def error(cls, message: str, raised: str = "") -> "ToolResult":
        return cls(json.dumps({"error": message}), True, raised)


@dataclass
class Hosted:
    """A conversation's environment goes by a number."""

    search_path: Sequence[str]
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    environments: dict[int, Any] = field(default_factory=dict)

    def load(self, key: str, target: str) -> None:
        self.functions[target] = import_target(key, target, self.search_path)

    def load_reward_model(self, name: str, folder: str, device: str) -> None:
        from hyperlaunch.rollouts.reward_model import RewardModel

        self.functions[name] = RewardModel(folder, device)

    def score(self, target: str, given: dict[str, Any], conversations: Sequence[int]) -> Any:
        scores = Scores([None] * len(given["completions"]), {}, {})
        given = _copied(given) | {
            "trainer_state": SimpleNamespace(**given["trainer_state"]),
            "log_extra": partial(_log_extra, scores),
            "log_metric": partial(_log_metric, scores),
        }
        if conversations:
            given["environments"] = [self.environments[number] for number in conversations]
        return _then(_call_with_known(self.functions[target], given), partial(_checked_scores, scores))

    def begin(self, target: str, arguments: Mapping[str, Any], number: int, columns: dict[str, Any]) -> Any:
        environment = self.environments[number] = self.functions[target](**_copied(arguments))
        if hasattr(environment, "reset"):
            return _then(_call_with_known(environment.reset, _copied(columns)), _check_nothing)
        return None

    def use_tool(self, number: int, name: str, arguments: dict[str, Any]) -> Any:
        """The model chooses the arguments, so what a tool raises is the model's to hear."""
        try:
            result = getattr(self.environments[number], name)(**arguments)
        except Exception as error:
            return _failed_call(error)
        return _awaited_call(result) if inspect.isawaitable(result) else ToolResult(_as_text(result))

    def reply(self, number: int, messages: list[dict[str, Any]]) -> Any:
        return _then(self.environments[number].reply(_copied(messages)), _checked_replies)

    def get_reward(self, number: int) -> Any:
        return _then(self.environments[number].get_reward(), _checked_number)

    def end_conversations(self) -> None:
        self.environments.clear()


def _copied(value: Any) -> Any:
    """With no part that it shares with another, or with itself: the user's code may change it."""
    return json.loads(json.dumps(value))


def _call_with_known(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """A function without `**kwargs` gets only what it names."""
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        given = {name: value for name, value in given.items() if name in parameters}
    return function(**given)


def _then(result: Any, convert: Callable[[Any], Any]) -> Any:
    async def later() -> Any:
        return convert(await result)

    return later() if inspect.isawaitable(result) else convert(result)


def _brief(value: Any) -> str:
    text = ascii(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _checked_scores(scores: Scores, result: Any) -> Scores:
    count = len(scores.values)
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise BadResult(f"returned {_brief(result)}. Return a list with a number or None for each answer.")
    values = list(result)
    if len(values) != count:
        raise BadResult(f"returned {len(values)} rewards for {count} answers. Return one for each.")
    return scores._replace(values=[_checked_number(value) for value in values])


def _checked_number(value: Any) -> float | None:
    if value is None:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value  # a scalar of NumPy or torch
    if not isinstance(value, numbers.Number) or isinstance(value, complex):
        raise BadResult(f"returned {_brief(value)} as a reward. Return a number, or None for no verdict.")
    number = float(value)  # type: ignore[arg-type]
    if not abs(number) <= _LARGEST_REWARD:
        said = "NaN" if math.isnan(number) else number
        raise BadResult(f"returned {said} as a reward. Return a finite number, or None for no verdict.")
    return number


def _log_extra(scores: Scores, column: str, values: Sequence[Any]) -> None:
    if len(values) != len(scores.values):
        raise BadResult(f"gave log_extra {len(values)} values for {len(scores.values)} answers.")
    scores.logged[str(column)] = _plain(list(values))


def _log_metric(scores: Scores, name: str, value: float) -> None:
    if math.isfinite(value):
        scores.metrics[str(name)] = float(value)


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str), parse_constant=str)


def _check_nothing(result: Any) -> None:
    if result is not None:
        raise BadResult(
            f"returned {_brief(result)} from reset. The answers of a group share their prompt, so put that "
            "into the record, and return None."
        )


async def _awaited_call(result: Awaitable[Any]) -> ToolResult:
    try:
        value = await result
    except Exception as error:
        return _failed_call(error)
    return ToolResult(_as_text(value))


def _failed_call(error: Exception) -> ToolResult:
    message = ": ".join(filter(None, [type(error).__name__, message_of(error)]))
    return ToolResult.error(message, what_it_raised(error))


def _as_text(result: Any) -> str:
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


def _checked_replies(result: Any) -> list[dict[str, Any]]:
    if result is None:
        return []
    if isinstance(result, str):
        result = {"role": "user", "content": result}
    replies = result if isinstance(result, list) else [result]
    if not all(isinstance(x, dict) and x.get("role") in _ROLES and "content" in x for x in replies):
        raise BadResult(
            f"replied {_brief(result)}. Return a text, None to end the conversation, or messages with a "
            "content and the role user or tool."
        )
    return [_plain(message) | {"content": _as_text(message["content"])} for message in replies]
