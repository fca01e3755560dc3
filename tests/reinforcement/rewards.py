"""The tests' reward functions. Their process imports this file, so it has no torch."""

import statistics


def share_of_even(completion_ids, is_flat, **_):
    """Some prompts give all their answers one reward, whose mean is not that number exactly."""
    shares = [statistics.fmean(token % 2 == 0 for token in ids) for ids in completion_ids]
    return [0.1 if flat else share for share, flat in zip(shares, is_flat, strict=True)]


def flat_in_step_two(completion_ids, is_flat, trainer_state, **_):
    return share_of_even(completion_ids, [trainer_state.global_step == 1 or x for x in is_flat])


def fails_in_step_three(completion_ids, is_flat, trainer_state, **_):
    if trainer_state.global_step == 2:
        raise ValueError("no verdict")
    return share_of_even(completion_ids, is_flat)


def length(completion_ids):
    return [len(ids) for ids in completion_ids]
