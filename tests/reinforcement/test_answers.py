"""Where answers lie, what they count for, and how large values reach all ranks."""

import numpy as np
import pytest

from hyperlaunch.data.answers import ADVANTAGES, Answer, AnswerRows, Packer
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.tasks.advantages import advantages_of
from tests.ranks import on_ranks


def group(number, prompt, *answers, pictures=None):
    return [
        Answer(number, prompt, ids, [-1.0] * len(ids), pictures, n + 1.0, 1.0)
        for n, ids in enumerate(answers)
    ]


def test_a_group_is_one_tree_until_it_outgrows_a_sequence():
    answers = group(0, [1, 2, 3], [4, 5, 6], [7, 8])
    arrays = AnswerRows(answers, Packer(9)).arrays([0])
    assert arrays["tokens"].tolist() == [[1, 2, 3, 4, 5, 3, 7, 0, 0]]
    assert arrays["labels"].tolist() == [[-100, -100, 4, 5, 6, 7, 8, -100, -100]]
    assert arrays["positions"].tolist() == [[0, 1, 2, 3, 4, 2, 3, 0, 1]]
    assert arrays[ADVANTAGES].tolist() == [[0, 0, 1, 1, 1, 2, 2, 0, 0]]
    assert AnswerRows(answers, Packer(6)).lengths == [5, 4]


def test_rows_hold_no_more_than_their_kernels_and_pictures_allow():
    short = [answer for number in range(8) for answer in group(number, [1, 2], *[[3]] * 8)]
    assert AnswerRows(short, Packer(512)).lengths == [8 * 9]
    assert AnswerRows(short, Packer(512, counts_branches=True)).lengths == [27, 27, 18]
    pictures = np.array([0, -1])
    twice = [*group(0, [1, 2], [3], pictures=pictures), *group(1, [1, 2], [3], pictures=pictures)]
    assert AnswerRows(twice, Packer(512)).lengths == [2, 2]


def test_an_answer_without_a_reward_is_in_no_mean():
    rewards = [(0, 1.0), (0, None), (0, 3.0), (1, None), (1, 5.0), (2, None), (2, None), *[(3, 0.1)] * 3]
    rollouts = [Rollout(number, 0, [1], [1], [0.0], False, 0, reward=x) for number, x in rewards]
    first, _, third, *others = found = advantages_of(rollouts, "group")
    assert third == -first == pytest.approx(1 / (2**0.5 + 1e-4))
    assert found[1] == 0 and not any(others)


def gather_uneven_texts(world):
    return [(len(text), text[:1]) for text in world.gather("ab"[world.rank] * (2**21 if world.rank else 3))]


@pytest.mark.ranks
@pytest.mark.slow
def test_rollouts_that_one_rank_has_reach_the_others():
    assert on_ranks(2, gather_uneven_texts) == [[(3, "a"), (2**21, "b")]] * 2
