"""Pipeline schedules as data: a list of actions for each stage. Piece i lies on stage i % stages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hyperlaunch.graph.ir.step import Target


class Action(NamedTuple):
    phase: str  # forward, backward or weights
    piece: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.phase} of micro-batch {self.micro_batch} in piece {self.piece}"


def schedule(name: str, num_stages: int, num_chunks: int, num_micro_batches: int) -> list[list[Action]]:
    """Every piece takes its micro-batches in rising order, in each phase."""
    return [_for_stage(name, stage, num_stages, num_chunks, num_micro_batches) for stage in range(num_stages)]


def actions_of(target: Target) -> list[list[Action]]:
    pp = target.config.pp
    name = pp.schedule if pp.stages > 1 else "1f1b"
    stages = schedule(name, pp.stages, pp.chunks, target.num_micro_batches)
    return stages if target.training else [[a for a in stage if a.phase == "forward"] for stage in stages]


def _for_stage(name: str, stage: int, num_stages: int, num_chunks: int, count: int) -> list[Action]:
    pieces = [stage + chunk * num_stages for chunk in range(num_chunks)]
    rounds = [range(first, min(first + num_stages, count)) for first in range(0, count, num_stages)]
    forward = [Action("forward", piece, i) for batches in rounds for piece in pieces for i in batches]
    backward = [Action("backward", piece, i) for batches in rounds for piece in pieces[::-1] for i in batches]
    later_stages = num_stages - stage - 1
    warmups = {"gpipe": len(forward), "interleaved": 2 * later_stages + (num_chunks - 1) * num_stages}
    warmup = min(warmups.get(name, later_stages), len(forward))
    actions = forward[:warmup]
    for done, action in enumerate(backward):
        actions += [*forward[warmup + done : warmup + done + 1], action]
        # Later stages hold fewer activations, so they can afford to leave weight gradients for the end.
        if name == "zero_bubble" and done >= stage:
            actions.append(Action("weights", stage, done - stage))
    if name == "zero_bubble":
        actions += [Action("weights", stage, i) for i in range(max(count - stage, 0), count)]
    return actions


def most_in_flight(actions: Sequence[Action]) -> int:
    """The most forward results that wait for their backward at one time."""
    closing = "weights" if any(action.phase == "weights" for action in actions) else "backward"
    held = most = 0
    for action in actions:
        held += (action.phase == "forward") - (action.phase == closing)
        most = max(most, held)
    return most


def simulate(
    stages: Sequence[Sequence[Action]], seconds: Callable[[Action], float], transfer_s: float = 0.0
) -> dict[Action, tuple[float, float]]:
    """When each action starts and ends. Actions that could never start are left out."""
    last_piece = max(action.piece for actions in stages for action in actions)
    times: dict[Action, tuple[float, float]] = {}
    done, clocks = [0] * len(stages), [0.0] * len(stages)
    num_timed = -1
    while num_timed < len(times):
        num_timed = len(times)
        for stage, actions in enumerate(stages):
            while done[stage] < len(actions):
                action = actions[done[stage]]
                needed = _needs(action, last_piece)
                if needed is not None and needed not in times:
                    break
                ready = times[needed][1] + transfer_s * (needed.piece != action.piece) if needed else 0.0
                start = max(clocks[stage], ready)
                clocks[stage] = start + seconds(action)
                times[action] = (start, clocks[stage])
                done[stage] += 1
    return times


def _needs(action: Action, last_piece: int) -> Action | None:
    phase, piece, micro_batch = action
    if phase == "forward":
        return Action(phase, piece - 1, micro_batch) if piece else None
    if phase == "weights":
        return Action("backward", piece, micro_batch)
    return (
        Action("forward", piece, micro_batch)
        if piece == last_piece
        else Action(phase, piece + 1, micro_batch)
    )
