"""Reward functions for `objective.rewards`. Each gives 1 or 0, and None for a record without an answer."""

import multiprocessing
import re
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from multiprocessing.pool import Pool
from typing import Any, TypeVar

from hyperlaunch.errors import InputError
from hyperlaunch.rollouts.worker import still_working

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MATH_PATIENCE_S = 10.0


def _checked_by(check: Callable[..., None]) -> Callable[[_Function], _Function]:
    """`check` gets the function's `objective.reward_args`, before any rank starts."""

    def attach(function: _Function) -> _Function:
        function.check_setup = check  # type: ignore[attr-defined]
        return function

    return attach


def final_text(completion: str | list[dict[str, Any]]) -> str:
    """A text, or the content of a chat's last message, without its reasoning, even if that does not end."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition("</think>")[2].partition("<think>")[0]


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Whether the text is the record's answer, or one of its list of them, but for spaces around it."""
    rewards: list[float | None] = []
    for completion, accepted in zip(completions, map(_accepted, answer), strict=True):
        rewards.append(float(final_text(completion).strip() in accepted) if accepted else None)
    return rewards


def _accepted(answer: Any) -> list[str]:
    """An empty cell is no answer. pandas writes it as NaN, and a whole number in its column as 7.0."""
    texts = []
    for each in answer if isinstance(answer, list) else [answer]:
        if isinstance(each, float) and each.is_integer():
            texts.append(str(int(each)))
        if each is not None and each == each and str(each).strip():
            texts.append(str(each).strip())
    return texts


def _check_pattern(pattern: Any = "") -> None:
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(
            f"objective.reward_args.matches_pattern.pattern is no regular expression: {error}. Correct it."
        ) from None


@_checked_by(_check_pattern)
def matches_pattern(completions: list[Any], pattern: str | list[str | None]) -> list[float | None]:
    """Whether a regular expression is found in the text. A dot matches line breaks too.

    `pattern` is an argument, or a column.
    """
    patterns = [pattern] * len(completions) if isinstance(pattern, str) else pattern
    texts = [each if isinstance(each, str) else _with_reasoning(each[-1]) for each in completions]
    return [
        float(re.search(own, text, re.DOTALL) is not None) if own else None
        for own, text in zip(patterns, texts, strict=True)
    ]


def _with_reasoning(message: dict[str, Any]) -> str:
    """As it was before it was parsed. Reasoning that nothing follows may never have been closed."""
    reasoning, content = message.get("reasoning_content"), message["content"]
    if not reasoning:
        return content
    return f"<think>\n{reasoning}\n</think>\n\n{content}" if content else f"<think>\n{reasoning}"


def _check_math_verify() -> None:
    if find_spec("math_verify") is None:
        raise InputError(
            "hyperlaunch.rewards.math_answer needs math-verify. Run: pip install 'hyperlaunch[math]'"
        )


@_checked_by(_check_math_verify)
def math_answer(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Whether the text's final number or formula equals the record's, by `math-verify`."""
    rewards: list[float | None] = []
    for completion, accepted in zip(completions, map(_accepted, answer), strict=True):
        still_working()
        verdict = _grader().apply_async(_verify, (accepted, final_text(completion)))
        try:
            rewards.append(verdict.get(_MATH_PATIENCE_S))
        except multiprocessing.TimeoutError:
            _grader().terminate()
            _grader.cache_clear()
            rewards.append(0.0)
    return rewards


@cache
def _grader() -> Pool:
    """math-verify's own limits need a main thread, and cannot end arithmetic such as a tower of powers."""
    import math_verify

    math_verify.parse("$x^2$")  # The first call builds its grammar, and no answer should pay for that.
    return multiprocessing.get_context("fork").Pool(1)


def _verify(accepted: list[str], text: str) -> float | None:
    from math_verify import parse, verify

    expected: list[Any] = []
    for solution in accepted:
        final = solution.rpartition("####")[2].strip()  # GSM8K's mark
        is_formula = not re.search(r"\$|\\boxed|\\\(|\\\[|(?<![\\\w])[^\W\d]{2,} [^\W\d]{2,}", final)
        expected += (parse(f"${final}$") if is_formula else []) or parse(final)
    return float(verify(expected, parse(text))) if expected else None
