"""What forward keeps in Python either does no harm, or is refused at the line that keeps it."""

import functools
import inspect
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from tests.layouts import Case, assert_matches, run_cases
from tests.zoo import Doing

NUM_CALLS = 0
TABLES = {}


class Keeping(Doing):
    shared = 0

    def __init__(self, what):
        super().__init__(what)
        self.calls, self.memory, self.history, self.is_first = 0, None, [], True
        self.schedule, self.numbers = SimpleNamespace(at={"step": 0}), itertools.count()
        self.own, self.generator = np.random.default_rng(0), torch.Generator()


def counter(model, x):
    model.calls += 1  # here
    return x if model.calls < 1000 else x * 2


def nested_counter(model, x):
    model.schedule.at["step"] += 1  # here
    return x


def class_counter(_, x):
    Keeping.shared += 1  # here
    return x


def global_counter(_, x):
    global NUM_CALLS
    NUM_CALLS += 1  # here
    return x


def iterator(model, x):
    return x * (next(model.numbers) < 1000)  # here


def tensor_counter(model, x):
    model.memory = torch.ones(()) if model.memory is None else model.memory + 1  # here
    return x


def memory(model, x):
    if model.memory is not None:
        x = x + model.memory  # here
    model.memory = x.detach()
    return x


def initialized_by_data(model, x):
    if model.memory is None:
        model.memory = x.detach().std()
    return x / model.memory  # here


def queue(model, x):
    model.history.append(x.detach())  # here
    return x


def first_call(model, x):
    x = x * (2 if model.is_first else 1)  # here
    model.is_first = False
    return x


def pythons_numbers(_, x):
    skips = random.randint(0, 99) > 99  # here
    return x if skips else x.tanh()


def numpys_numbers(_, x):
    return x * np.random.rand()  # here


def own_generator(model, x):
    return x + torch.tensor(model.own.random(8), dtype=x.dtype)  # here


def torch_generator(model, x):
    return x + torch.randn(x.shape, generator=model.generator)  # here


@pytest.mark.long
@pytest.mark.parametrize(
    ("what", "message"),
    [
        (counter, "changes Keeping.calls in every call"),
        (nested_counter, r"changes Keeping.schedule.at\['step'\]"),
        (class_counter, "changes Keeping.shared"),
        (global_counter, "changes NUM_CALLS"),
        (iterator, "changes Keeping.numbers"),
        (tensor_counter, "reads Keeping.memory"),
        (memory, "reads Keeping.memory"),
        (initialized_by_data, "reads Keeping.memory"),
        (queue, "changes Keeping.history"),
        (first_call, "computes something else"),
        (pythons_numbers, "draws from Python's generator"),
        (numpys_numbers, "draws from NumPy's generator"),
        (own_generator, "draws from Keeping.own"),
        (torch_generator, "randn is given a generator"),
    ],
)
def test_state_that_would_freeze_is_refused(what, message):
    lines, first = inspect.getsourcelines(what)
    line = first + next(number for number, text in enumerate(lines) if "# here" in text)
    with pytest.raises(InputError, match=rf"test_python_state.py:{line}: .*{message}"):
        Case(make=Keeping, shape={"what": what}).graph()
    assert Keeping.shared == NUM_CALLS == 0


def table():
    return torch.arange(8) / 8


remembered_table = functools.cache(table)


def tables(model, x):
    if not model.history:
        model.history.append(table())
    if model.memory is None:
        model.memory = made = table()
    else:
        made = model.memory[:8]
    return x * model.history[0] + made + TABLES.setdefault(len(x), table()) + remembered_table()


def left_behind(model, x):
    model.history, model.shape = [], x.shape
    model.history.append(x.tanh())
    return x + model.history[0]


def fixed_numbers(_, x):
    return x[..., random.Random(0).sample(range(8), 8)]


@pytest.mark.long
@pytest.mark.parametrize("what", [tables, left_behind, fixed_numbers])
def test_what_does_no_harm_trains(what):
    case = Case(make=Keeping, shape={"what": what}, rows=4)
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())
