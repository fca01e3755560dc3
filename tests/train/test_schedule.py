import pytest

from hyperlaunch.config.schema.training import LrScheduleConfig
from hyperlaunch.optim.schedule import learning_rate


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({}, [1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"kind": "linear", "min_ratio": 0}, [1, 0.75, 0.5, 0.25, 0]),
        ({"kind": "linear", "warmup_steps": 2, "min_ratio": 0.4}, [0.5, 1, 0.8, 0.6, 0.4]),
        ({"kind": "linear", "total_steps": 3, "min_ratio": 0.5}, [1, 0.75, 0.5, 0.5]),
        ({"kind": "linear", "total_steps": 11, "min_ratio": 0}, [1, 0.9, 0.8]),
        ({"kind": "cosine", "warmup_steps": 2, "min_ratio": 0}, [0.5, 1, 0.75, 0.25, 0]),
        ({"kind": "cosine"}, [1]),
        ({"kind": "cosine", "warmup_steps": 4}, [0.25, 0.5]),
        ({"warmup_ratio": 0.3}, [0.5, 1, 1, 1]),
        ({"warmup_ratio": 0.07, "total_steps": 100}, [step / 7 for step in range(1, 8)]),
        ({"kind": "linear", "warmup_ratio": 0.4, "min_ratio": 0.4}, [0.5, 1, 0.8, 0.6, 0.4]),
        ({"kind": "wsd"}, [1] * 8 + [0.55, 0.1]),
        ({"kind": "wsd", "warmup_steps": 2, "decay_steps": 3}, [0.5, 1, 1, 0.7, 0.4, 0.1]),
    ],
)
def test_rates(keys, rates):
    schedule = LrScheduleConfig(**keys)
    found = [learning_rate(step, 2.0, schedule, len(rates)) for step in range(1, len(rates) + 1)]
    assert found == pytest.approx([2 * rate for rate in rates])
