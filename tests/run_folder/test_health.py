import json
import random

import pytest

from hyperlaunch.run_folder.health import Health


def after(losses, grad_norms=None):
    """A run that saves at every step, and passes through JSON on the way."""
    health = Health()
    for step, loss in enumerate(losses, start=1):
        health.record(step, loss, grad_norms[step - 1] if grad_norms else 1.0)
        health.add_checkpoint(step)
        health = Health.from_plain(json.loads(json.dumps(health.to_plain())))
    return health


@pytest.mark.parametrize(
    ("losses", "last_healthy"),
    [
        ([5, 4, 3, 2], 3),
        ([5, 4, 300, 200, 50], 1),
        ([5, 4, 300, 4, 3], 4),
        ([5] + [2] * 30 + [5] * 100, 30),
        ([2] * 30 + [2 * 1.01**count for count in range(1, 200)], 48),
        ([1e-4] * 30 + [1e-2], 30),
        ([-5] * 30, 29),
    ],
    ids=["falling", "a jump", "a spike", "back at the first loss", "a slow rise", "near zero", "negative"],
)
def test_the_last_healthy_checkpoint(losses, last_healthy):
    assert after(losses).last_healthy == last_healthy


def test_a_divergence_is_seen_soon_after_a_fast_descent():
    assert after([5.6 * 0.9**count for count in range(21)] + [4.5] * 10).last_healthy == 20


def test_a_model_without_a_gradient_is_not_healthy():
    assert after([5, 5, 5, 5], [1, 1, 0, 0]).protected([4, 3, 2, 1]) == {1}


def test_after_a_change_to_harder_data_the_last_finite_one_stays_too():
    assert after([1, 1, 3, 3, 3]).protected([5, 4, 3, 2, 1]) == {1, 4}


def test_noise_is_seldom_taken_for_divergence():
    health, noise = Health(range(5000)), random.Random(0)
    doubts = [health.record(step, noise.gauss(2, 0.3), 1.0) for step in range(1, 5001)]
    assert sum(doubts) < 0.02 * len(doubts)
