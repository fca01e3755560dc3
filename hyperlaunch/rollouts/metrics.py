"""What a step's rollouts add to its row of `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from hyperlaunch.rollouts.rollout import Rollout

EACH_REWARD = "rewards/"  # ahead of a function's name


def rollout_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Means over the answers. `reward_std` is the mean over the groups of the deviation within each."""
    values: dict[str, list[float]] = defaultdict(list)
    groups: dict[int, list[float]] = defaultdict(list)
    for rollout in rollouts:
        if rollout.rewards and rollout.reward is not None:
            values["reward"].append(rollout.reward)
            groups[rollout.group].append(rollout.reward)
        for name, reward in rollout.rewards.items():
            if reward is not None:
                values[EACH_REWARD + name].append(reward)
        for name, value in rollout.metrics.items():
            values[f"logged/{name}"].append(value)
        values["answer_tokens"].append(sum(logprob is not None for logprob in rollout.logprobs))
        values["cut_off"].append(rollout.is_cut_off)
    if any(rollout.num_turns > 1 or rollout.num_tool_errors for rollout in rollouts):
        values["turns"] = [rollout.num_turns for rollout in rollouts]
        values["tool_errors"] = [rollout.num_tool_errors for rollout in rollouts]
    for rewards in groups.values():
        if len(rewards) > 1:
            values["reward_std"].append(stdev(rewards))
            values["equal_groups"].append(min(rewards) == max(rewards))
    return {name: fmean(each) for name, each in values.items()}
