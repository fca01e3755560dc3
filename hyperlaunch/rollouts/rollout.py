"""A sampled answer with its reward."""

from collections.abc import Mapping
from dataclasses import dataclass, field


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
    reward: float = 0.0  # the weighted sum of `rewards`
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # by function
