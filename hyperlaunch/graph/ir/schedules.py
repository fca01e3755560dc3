"""Pipeline schedules as data: a list of actions for each stage. Virtual stage i lies on stage i % stages.

Each has a warm-up of forwards, a steady state of one forward and one backward in turn, and a cool-down.

    gpipe          the warm-up is all forwards           Huang et al., 2019, arXiv:1811.06965
    1f1b           one forward for each later stage      Narayanan et al., 2021, arXiv:2006.09503
    interleaved    several virtual stages on a stage     Narayanan et al., 2021, arXiv:2104.04473
    zero_bubble    weight gradients fill the idle time   Qi et al., 2024, arXiv:2401.10241 (ZB-H1)
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from hyperlaunch.graph.ir.step import CompileSpec, Phase


class Action(NamedTuple):
    phase: Phase
    virtual_stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.phase} of micro-batch {self.micro_batch} in virtual stage {self.virtual_stage}"


class Transfer(NamedTuple):
    sender: Action
    receiver: Action


def schedule(name: str, num_stages: int, num_chunks: int, num_micro_batches: int) -> list[list[Action]]:
    """Every virtual stage takes its micro-batches in rising order, in each phase."""
    return [_for_stage(name, stage, num_stages, num_chunks, num_micro_batches) for stage in range(num_stages)]


def actions_of(target: CompileSpec, num_micro_batches: int | None = None) -> list[list[Action]]:
    pp = target.config.pp
    name = pp.schedule if pp.stages > 1 else "1f1b"
    stages = schedule(name, pp.stages, pp.chunks, num_micro_batches or target.num_micro_batches)
    return stages if target.training else [[a for a in stage if a.phase is Phase.FORWARD] for stage in stages]


def shortened(target: CompileSpec) -> int:
    """The micro-batches that show all that a step does. Any more only repeat the steady state."""
    pp, count = target.config.pp, target.num_micro_batches
    enough = 3 * pp.stages * math.ceil(4 / pp.stages)
    grows = pp.schedule == "gpipe" and pp.stages > 1
    return count if grows or count < 2 * enough else enough


def _for_stage(name: str, stage: int, num_stages: int, num_chunks: int, count: int) -> list[Action]:
    own = [stage + chunk * num_stages for chunk in range(num_chunks)]  # its virtual stages
    forward: list[Action] = []
    backward: list[Action] = []
    # Each virtual stage in turn takes as many micro-batches as there are stages.
    for first in range(0, count, num_stages):
        batches = range(first, min(first + num_stages, count))
        forward += [Action(Phase.FORWARD, index, i) for index in own for i in batches]
        backward += [Action(Phase.BACKWARD, index, i) for index in reversed(own) for i in batches]
    later_stages = num_stages - stage - 1
    warmups = {"gpipe": len(forward), "interleaved": 2 * later_stages + (num_chunks - 1) * num_stages}
    warmup = min(warmups.get(name, later_stages), len(forward))
    actions = forward[:warmup]
    for done, action in enumerate(backward):
        actions += [*forward[warmup + done : warmup + done + 1], action]
        # Later stages hold fewer activations, so they can afford to leave weight gradients for the end.
        if name == "zero_bubble" and done >= stage:
            actions.append(Action(Phase.WEIGHTS, stage, done - stage))
    if name == "zero_bubble":
        actions += [Action(Phase.WEIGHTS, stage, i) for i in range(max(count - stage, 0), count)]
    return actions


def most_in_flight(actions: Sequence[Action]) -> int:
    """The most forward results that wait for their backward at one time."""
    closing = Phase.WEIGHTS if any(action.phase is Phase.WEIGHTS for action in actions) else Phase.BACKWARD
    held = most = 0
    for action in actions:
        held += (action.phase is Phase.FORWARD) - (action.phase == closing)
        most = max(most, held)
    return most


def simulate(
    stages: Sequence[Sequence[Action]], seconds: Callable[[Action], float], transfer_s: float = 0.0
) -> dict[Action, tuple[float, float]]:
    """When each action starts and ends. Actions that could never start are left out."""
    last_virtual_stage = max(action.virtual_stage for actions in stages for action in actions)
    times: dict[Action, tuple[float, float]] = {}
    done, clocks = [0] * len(stages), [0.0] * len(stages)
    num_timed = -1
    while num_timed < len(times):
        num_timed = len(times)
        for stage, actions in enumerate(stages):
            while done[stage] < len(actions):
                action = actions[done[stage]]
                needed = _needs(action, last_virtual_stage)
                if needed is not None and needed not in times:
                    break
                ready = times[needed][1] if needed else 0.0
                if needed and needed.virtual_stage != action.virtual_stage:
                    ready += transfer_s
                start = max(clocks[stage], ready)
                clocks[stage] = start + seconds(action)
                times[action] = (start, clocks[stage])
                done[stage] += 1
    return times


def in_order_of_time(stages: Sequence[Sequence[Action]]) -> Sequence[Action | Transfer]:
    """All stages' actions, and the transfers between them, as they start on equally fast stages."""
    return _in_order_of_time(tuple(map(tuple, stages)))


@lru_cache(maxsize=4)  # Each stage asks.
def _in_order_of_time(stages: tuple[tuple[Action, ...], ...]) -> tuple[Action | Transfer, ...]:
    defers_weights = any(action.phase is Phase.WEIGHTS for action in stages[0])
    times = simulate(stages, lambda a: 2 if a.phase is Phase.BACKWARD and not defers_weights else 1)
    halfway = {
        (a.virtual_stage % len(stages), end - 1) for a, (start, end) in times.items() if end - start > 1
    }
    last_virtual_stage = max(action.virtual_stage for action in times)
    moments: dict[Action | Transfer, tuple[float, ...]] = {}
    for action, (start, _) in times.items():
        moments[action] = (start, math.inf)
        sender = _needs(action, last_virtual_stage)
        if sender is not None and sender.virtual_stage != action.virtual_stage:
            sent = times[sender][1]
            # A receive is posted between two actions, so what is sent during a backward moves at its end.
            moves = sent + 1 if (action.virtual_stage % len(stages), sent) in halfway else sent
            # Of those that move at one time, the one that has come furthest goes first.
            furthest = (
                (0, -sender.virtual_stage) if sender.phase is Phase.FORWARD else (1, sender.virtual_stage)
            )
            moments[Transfer(sender, action)] = (moves, sent, *furthest)
    return tuple(sorted(moments, key=moments.__getitem__))


def _needs(action: Action, last_virtual_stage: int) -> Action | None:
    phase, virtual_stage, micro_batch = action
    if phase is Phase.FORWARD:
        return Action(phase, virtual_stage - 1, micro_batch) if virtual_stage else None
    if phase is Phase.WEIGHTS:
        return Action(Phase.BACKWARD, virtual_stage, micro_batch)
    if virtual_stage == last_virtual_stage:
        return Action(Phase.FORWARD, virtual_stage, micro_batch)
    return Action(phase, virtual_stage + 1, micro_batch)
