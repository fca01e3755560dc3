"""Refuse a step whose ranks could disagree or wait for ever, or whose axes carry more than their budget."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.analysis.deadlock import Event, find_fault
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.messages import Message
from hyperlaunch.graph.ir.program import TOTALS, tied_sums, turns
from hyperlaunch.graph.ir.schedules import Action, shortened
from hyperlaunch.graph.ir.step import StepGraph, tensors, value, where
from hyperlaunch.passes.base import GraphPass


class Audit(GraphPass):
    name = "audit"
    requires = ("launch_and_wait",)

    def run(self, step: StepGraph) -> str:
        _check_budget(step)
        mesh = step.target.mesh
        # The ranks of a stage run one graph, so one pipeline stands for all of them.
        programs = {rank: list(events(step, rank)) for rank in mesh.members(0, ["pp"])}
        fault = find_fault(programs, in_launch_order=step.target.hardware.device == "cuda")
        if fault is None and step.gather is not None:
            fault = _compare_ranks(step, hashlib.sha256(repr(programs).encode()).hexdigest())
        if fault:
            raise HyperlaunchError(
                f"The step would hang. {fault} Check passes.extra, "
                "and that all ranks have the same model code."
            )
        count = sum(not event.waits for program in programs.values() for event in program)
        return f"{count} operations replayed"


def _compare_ranks(step: StepGraph, digest: str) -> str | None:
    """Each rank has built its own graphs. Where those differ, replay what the ranks would really do."""
    assert step.gather is not None
    if len(set(step.gather(digest))) == 1:
        return None
    everyone = step.gather(list(events(step, step.rank)))
    return find_fault(
        {
            rank: [Event(n, w, g, tuple(m), s, a) for n, w, g, m, s, a in program]
            for rank, program in enumerate(everyone)
        },
        in_launch_order=step.target.hardware.device == "cuda",
    )


def _check_budget(step: StepGraph) -> None:
    allowed = step.target.config.audit.allow
    for node in step.nodes():
        if node.target is ops.launch:
            kind, axes = ops.launched(node)[0].kind, ops.launched(node)[0].axis.split("+")
        elif node.target in (ops.send, ops.receive):
            kind, axes = "send" if node.target is ops.send else "recv", ["pp"]
        else:
            continue
        for axis in axes:
            if kind not in allowed.get(axis, [kind]) and step.target.mesh.size([axis]) > 1:
                raise InputError(
                    f"{where(node)} needs {kind} along {axis}, and audit.allow.{axis}={list(allowed[axis])} "
                    "forbids that. Change the model or the layout, or allow it."
                )


def events(step: StepGraph, rank: int) -> Iterator[Event]:
    mesh, numbers = step.target.mesh, itertools.count()
    stage = mesh.index(rank, ["pp"])
    started: dict[tuple[Node, int], int] = {}
    alike: dict[Node, Event] = {}  # a collective's event, which differs little between micro-batches

    def begin(what: Any, likes: Sequence[Tensor], action: Action | str) -> Event:
        shapes = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in likes)
        if isinstance(what, Message) and isinstance(action, Action):
            # The wire carries no micro-batch number. It is in the signature so that a swap is found here.
            signature = f"message {what} of micro-batch {action.micro_batch} ({shapes})"
            return Event(next(numbers), False, repr(what), what.ranks(mesh, rank), signature, str(action))
        return Event(
            next(numbers),
            False,
            repr(what.communicator),
            what.members(mesh, rank),
            f"{what} of {shapes}",
            str(action),
        )

    is_planned = step.gather is None
    for turn in turns(step, stage, shortened(step.target) if is_planned else None):
        for action, node in turn.posts:
            yield (event := begin(node.args[0], tensors(value(node)), action))
            started[node, action.micro_batch] = event.number
        text, micro_batch = str(turn.action), turn.action.micro_batch
        for node, _ in turn.instructions:
            target = node.target
            if target is ops.wait or target is ops.receive:
                source = first_input(node) if target is ops.wait else node
                yield Event(started.pop((source, micro_batch)), True)
            elif target is ops.launch or target is ops.send:
                if like := alike.get(node):
                    event = Event(next(numbers), False, like.group, like.members, like.signature, text)
                else:
                    event = begin(node.args[0], [value(x) for x in ops.launched(node)[1]], turn.action)
                    alike |= {node: event} if target is ops.launch else {}
                yield event
                started[node, micro_batch] = event.number
    closing = [sum_ for sum_ in tied_sums(step) if stage in sum_.stages]
    for collective in [*closing, TOTALS] if mesh.world_size > 1 else []:
        yield (event := begin(collective, [], "end of the step"))
        yield Event(event.number, waits=True)
