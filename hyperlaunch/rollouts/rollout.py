"""A sampled answer with its reward."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Rollout:
    """A row of `rollouts/step-N.jsonl`. Answers of one group share their prompt."""

    group: int  # within the step, from 0
    record: int  # the prompt's number in the data
    prompt_ids: list[int]
    completion_ids: list[int]  # as sampled, with an environment's tokens between the turns
    logprobs: list[float | None]  # the sampler's, for each of them. None for an environment's token.
    is_cut_off: bool
    weights_of_step: int  # The sampler had the weights after this step.
    prompt: str = ""
    completion: str = ""
    reward: float | None = 0.0  # the weighted sum of `rewards`. None if each of them is.
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # by function
    place: str = ""  # the prompt's file and line
    num_turns: int = 1
    num_tool_errors: int = 0  # the calls that got an error as their result
    logged: Mapping[str, Any] = field(default_factory=dict)  # by the functions, through `log_extra`
    metrics: Mapping[str, float] = field(default_factory=dict)  # for its group, through `log_metric`
