import random
from collections import deque
from dataclasses import replace

import pytest

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.graph.analysis.deadlock import Event, find_fault
from hyperlaunch.graph.ir import program
from hyperlaunch.graph.ir.schedules import (
    Action,
    Transfer,
    in_order_of_time,
    most_in_flight,
    schedule,
    simulate,
)
from hyperlaunch.passes.rank.audit import Audit
from tests.layouts import Case
from tests.pairwise import slow
from tests.zoo import Mixing

NAMES = ("gpipe", "1f1b", "interleaved", "zero_bubble")


def draws(name, count, most_stages=8):
    pick = random.Random(name)
    for _ in range(count):
        stages = pick.randint(2, most_stages)
        if name == "interleaved":
            yield stages, pick.randint(2, 3), stages * pick.randint(1, 4)
        else:
            yield stages, 1, pick.randint(1 if name == "gpipe" else stages, 20)


def idle_share(name, stages, chunks, count):
    """Forward, input gradients and weight gradients cost the same."""
    costs = {"forward": 1, "weights": 1, "backward": 1 if name == "zero_bubble" else 2}
    times = simulate(schedule(name, stages, chunks, count), lambda action: costs[action.phase] / chunks)
    return (max(end for _, end in times.values()) - 3 * count) / (3 * count)


@pytest.mark.parametrize("name", NAMES)
def test_every_action_runs_once(name):
    phases = ("forward", "backward", "weights")[: 2 + (name == "zero_bubble")]
    for stages, chunks, count in draws(name, 50):
        lists = schedule(name, stages, chunks, count)
        expected = [
            Action(phase, virtual_stage, i)
            for phase in phases
            for virtual_stage in range(stages * chunks)
            for i in range(count)
        ]
        assert sorted(action for actions in lists for action in actions) == sorted(expected)
        assert simulate(lists, lambda _: 1).keys() == set(expected)


@pytest.mark.long
@pytest.mark.parametrize("num_draws", [2, slow(6)])
@pytest.mark.parametrize("name", NAMES)
def test_no_schedule_deadlocks_under_nccls_rules(name, num_draws):
    for stages, chunks, count in draws(name, num_draws, most_stages=5):
        keys = {"pp": {"stages": stages, "schedule": name, "chunks": chunks}}
        case = Case(keys, Mixing, {"way": "rotate", "num_layers": stages * chunks}, rows=count, micro=1)
        num_messages = 2 * (stages * chunks - 1) * count
        step = case.graph(stages, "overlap")
        for device in ("cpu", "cuda"):
            step.target = replace(step.target, hardware=Hardware(device=device))
            assert Audit().run(step) == f"{2 * num_messages + stages} operations replayed"


def test_idle_time():
    for stages, chunks, count in draws("interleaved", 50):
        assert idle_share("1f1b", stages, 1, count) == pytest.approx((stages - 1) / count)
        assert idle_share("interleaved", stages, chunks, count) == pytest.approx(
            (stages - 1) / count / chunks
        )
    for stages, _, count in draws("zero_bubble", 50):
        assert idle_share("zero_bubble", stages, 1, count) <= (stages - 1) / count / 3 + 1e-9


@pytest.mark.parametrize(
    ("name", "held"), [("1f1b", [4, 3, 2, 1]), ("zero_bubble", [4] * 4), ("gpipe", [32] * 4)]
)
def test_activations_in_flight(name, held):
    assert list(map(most_in_flight, schedule(name, 4, 1, 32))) == held


def exchange(number, signature, group="g", waits=True):
    return [Event(number, False, group, (0, 1), signature, "step"), *[Event(number, waits=True)] * waits]


def test_a_group_runs_its_operations_in_order():
    fault = find_fault(
        {0: exchange(0, "a", waits=False) + exchange(1, "b"), 1: exchange(0, "b") + exchange(1, "a")}
    )
    assert fault == "Mismatch: rank 1's b in the step meets rank 0's a in the step."


def test_two_groups_in_opposite_orders_deadlock():
    fault = find_fault(
        {0: exchange(0, "a") + exchange(1, "b", "h"), 1: exchange(0, "b", "h") + exchange(1, "a")}
    )
    assert fault == "Deadlock: nothing answers rank 0's a in the step; nor rank 1's b in the step."


def test_a_send_needs_its_receive():
    assert (
        find_fault({0: exchange(0, "send", waits=False), 1: []})
        == "Unmatched: nothing answers rank 0's send in the step."
    )


def test_in_launch_order_an_operation_waits_until_the_one_before_has_completed():
    """Each rank sends before it receives, on a communicator for each direction."""
    programs = {
        0: exchange(0, "a", waits=False) + exchange(1, "b", "h"),
        1: exchange(0, "b", "h", waits=False) + exchange(1, "a"),
    }
    assert find_fault(programs) is None
    assert find_fault(programs, in_launch_order=True).startswith("Deadlock: nothing answers rank 0's a")


@pytest.mark.long
def test_the_audit_refuses_neighbours_that_launch_their_links_in_opposite_orders(monkeypatch):
    step = Case({"pp": {"stages": 2}}).graph(2, "overlap", Hardware(device="cuda"))
    monkeypatch.setattr(program, "_in_one_order", lambda actions, _: (program._Posts([a]) for a in actions))
    with pytest.raises(HyperlaunchError, match=r"Deadlock.*rank 0's message forward.*1's message backward"):
        Audit().run(step)


def time_in_launch_order(name, stages, chunks, count):
    """A step's length if a message moves only when it is the oldest open one on both ranks."""
    costs = {"forward": 1, "weights": 1, "backward": 1 if name == "zero_bubble" else 2}
    lists = schedule(name, stages, chunks, count)
    order = in_order_of_time(lists)
    messages = dict(event for event in order if isinstance(event, Transfer))
    work = []  # for each stage: messages, named by their receivers, and actions as 1-tuples
    for actions in lists:
        work.append(deque())
        for action, posts in zip(actions, program._in_one_order(actions, order), strict=True):
            sent = [messages[action]] if action in messages else []
            work[-1] += [*posts.at_start, (action,), *posts.before_send, *sent]
    clocks, link_free, arrived = [0] * stages, [0] * stages, {}

    def compute(stage):
        while work[stage] and len(work[stage][0]) == 1:
            (action,) = work[stage].popleft()
            clocks[stage] = max(clocks[stage], arrived.get(action, 0)) + costs[action.phase]

    for sender, receiver in messages.items():
        pair = [sender.virtual_stage % stages, receiver.virtual_stage % stages]
        for stage in pair:
            compute(stage)
            assert work[stage].popleft() == receiver
        arrived[receiver] = max(max(clocks[stage], link_free[stage]) for stage in pair)
        link_free[pair[0]] = link_free[pair[1]] = arrived[receiver]
    for stage in range(stages):
        compute(stage)
    return max(clocks) / chunks


@pytest.mark.parametrize("name", NAMES)
def test_one_order_of_launches_adds_no_idle_time(name):
    for draw in draws(name, 50):
        ideal = 3 * draw[2] * (1 + idle_share(name, *draw))
        assert time_in_launch_order(name, *draw) == pytest.approx(ideal), draw
