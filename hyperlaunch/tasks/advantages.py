"""From a step's rewards to what each answer counts for. The host works it out, so rows stay independent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.rollouts.rollout import Rollout

_EPSILON = 1e-4  # beside a standard deviation


def advantages_of(rollouts: Sequence[Rollout], scale: str) -> np.ndarray:
    """Each reward less its group's mean, scaled. An answer without a reward gets 0, and is in no mean."""
    rewards = np.array([rollout.reward for rollout in rollouts], np.float64)  # NaN for None
    groups = np.where(np.isnan(rewards), -1, [rollout.group for rollout in rollouts])
    advantages = np.zeros(len(rollouts))
    for group in np.unique(groups[groups >= 0]):
        own = rewards[groups == group]
        if own.min() == own.max():  # Their mean may differ from them by rounding.
            continue
        compared = own if scale == "group" else rewards[groups >= 0]
        deviation = 1.0 if scale == "none" else compared.std(ddof=1) + _EPSILON
        advantages[groups == group] = (own - own.mean()) / deviation
    return advantages


def token_weights(rollouts: Sequence[Rollout], config: ObjectiveConfig, max_tokens: int) -> np.ndarray:
    """For each answer, what the loss of one of its tokens is multiplied by."""
    counts = num_own_tokens(rollouts)
    if config.cut_off == "mask":
        counts[[rollout.is_cut_off for rollout in rollouts]] = 0
    divisors = {
        "step": counts.sum(),
        "answer": counts * len(rollouts),
        "max_tokens": max_tokens * len(rollouts),
    }
    return (counts > 0) / np.maximum(divisors[config.normalize], 1)


def num_own_tokens(rollouts: Sequence[Rollout]) -> np.ndarray:
    """Those that the model has chosen, without an environment's."""
    return np.array([len(rollout.logprobs) - rollout.logprobs.count(None) for rollout in rollouts])


def with_overlong_penalty(rollout: Rollout, num_tokens: int, max_tokens: int) -> Rollout:
    """It grows from 0 to 1 over the last `num_tokens` that an answer may have."""
    penalty = min(max_tokens - num_tokens - len(rollout.completion_ids), 0) / num_tokens
    reward = None if rollout.reward is None else rollout.reward + penalty
    return replace(rollout, reward=reward, rewards={**rollout.rewards, "overlong": penalty})
