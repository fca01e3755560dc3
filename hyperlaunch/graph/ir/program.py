"""What a rank does in a step, in order. The runtime runs this; `audit` and `plan` read it."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from hyperlaunch.config.collectives import AllReduce, Collective, HostCopy
from hyperlaunch.config.schema.pass_config import AXES
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import is_sole_use
from hyperlaunch.graph.ir.messages import Message
from hyperlaunch.graph.ir.schedules import Action, Transfer, actions_of, in_order_of_time
from hyperlaunch.graph.ir.step import Phase, StepGraph, When, label, value

# In float64: the gradients' sum of squares, the cross entropy, the counts, and the objective's named terms.
TOTALS = AllReduce(AXES)


def size_of_totals(step: StepGraph) -> int:
    return 2 + len(step.counts) + sum(math.prod(term.shape) for term in step.terms.values())


class Instruction(NamedTuple):
    node: Node
    frees: tuple[Node, ...]  # values that nothing reads afterwards; a view keeps the memory under it


@dataclass(frozen=True)
class Turn:
    """An action, or a part of one: post the receives of `posts`, then run the instructions."""

    action: Action
    posts: tuple[tuple[Action, Node], ...]
    instructions: Sequence[Instruction]


class _Posts(NamedTuple):
    """The actions whose receives are posted at an action's start, and those just before its send."""

    at_start: Sequence[Action]
    before_send: Sequence[Action] = ()


Listings = dict[tuple[int, bool, bool], dict[Phase, list[Instruction]]]


def turns(
    step: StepGraph, stage: int, num_micro_batches: int | None = None, listings: Listings | None = None
) -> Iterator[Turn]:
    """`listings` keeps what a call with another number of micro-batches can use again."""
    stages = actions_of(step.target, num_micro_batches)
    actions, on_gpu = stages[stage], step.target.hardware.device == "cuda"
    last = max(action.micro_batch for action in actions)
    listings = {} if listings is None else listings
    receives = {
        (virtual_stage, label(node).phase): node
        for virtual_stage, graph in enumerate(step.graphs)
        for node in graph.find_nodes(op="call_function", target=ops.receive)
    }

    def receives_of(coming: Sequence[Action]) -> tuple[tuple[Action, Node], ...]:
        return tuple(
            (a, receives[a.virtual_stage, a.phase]) for a in coming if (a.virtual_stage, a.phase) in receives
        )

    all_posts = _in_one_order(actions, in_order_of_time(stages)) if on_gpu else _one_ahead(actions)
    for action, posts in zip(actions, all_posts, strict=True):
        key = (action.virtual_stage, action.micro_batch == 0, action.micro_batch == last)
        if key not in listings:
            listings[key] = _listing(step.graphs[action.virtual_stage], *key[1:])
        instructions = listings[key][action.phase]
        if early := receives_of(posts.before_send):
            sends = (index for index, each in enumerate(instructions) if each.node.target is ops.send)
            cut = next(sends, len(instructions))
            yield Turn(action, receives_of(posts.at_start), instructions[:cut])
            yield Turn(action, early, instructions[cut:])
        else:
            yield Turn(action, receives_of(posts.at_start), instructions)


def _one_ahead(actions: Sequence[Action]) -> Iterator[_Posts]:
    """On CPUs an open receive holds up nothing, so each is posted an action before it is needed."""
    yield _Posts(actions[:2])
    for index in range(1, len(actions)):
        yield _Posts(actions[index + 1 : index + 2])


def _in_one_order(actions: Sequence[Action], order: Sequence[Action | Transfer]) -> Iterator[_Posts]:
    """NCCL needs one order of launches on all devices, over all communicators. Each rank follows `order`.

    A send is launched as soon as its value exists, after the receives that come before it. The earliest open
    transfer is then the next on both of its ranks, so nothing hangs even if each launch blocks the device.
    """
    own, places = set(actions), {event: place for place, event in enumerate(order)}
    transfers = [event for event in order if isinstance(event, Transfer)]
    leaving = {each.sender: places[each] for each in transfers}
    waiting = deque(each for each in transfers if each.receiver in own)

    def before(place: int) -> list[Action]:
        due = []
        while waiting and places[waiting[0]] < place:
            due.append(waiting.popleft().receiver)
        return due

    for action in actions:
        yield _Posts(before(places[action]), before(leaving.get(action, 0)))


def _listing(graph: Graph, is_first: bool, is_last: bool) -> dict[Phase, list[Instruction]]:
    """One micro-batch's instructions by phase. A graph without a pause runs whole in `forward`."""
    runs = {When.EVERY: True, When.FIRST: is_first, When.LAST: is_last}
    nodes = [node for node in graph.nodes if node.op == "call_function" and runs[label(node).when]]
    last_reader = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
    frees: dict[Node, list[Node]] = defaultdict(list)
    for source, reader in last_reader.items():
        if source.op != "placeholder" and (is_last or not lasts_the_step(source)):
            frees[reader].append(source)
    listing: dict[Phase, list[Instruction]] = defaultdict(list)
    phase = Phase.FORWARD
    for node in nodes:
        if node.target is ops.pause:
            phase = Phase(str(node.args[0]))
        else:
            listing[phase].append(Instruction(node, tuple(frees[node])))
    return listing


def lasts_the_step(node: Node) -> bool:
    """Made in the first micro-batch, and read in the others."""
    return label(node).when is When.FIRST and any(label(user).when is not When.FIRST for user in node.users)


def donated(inputs: list[Node]) -> list[bool]:
    """Which of a collective's inputs it may overwrite."""
    return [
        is_sole_use(x) and value(x).is_contiguous() and inputs.count(x) == 1 and not lasts_the_step(x)
        for x in inputs
    ]


def tied_sums(step: StepGraph) -> dict[Collective, list[str]]:
    """Gradients of weights that several stages hold, summed once the schedule is through."""
    sums: dict[Collective, list[str]] = defaultdict(list)
    for name in dict.fromkeys(str(node.args[1]) for node in step.nodes() if node.target is ops.set_gradient):
        if len(stages := step.state[name].stages) > 1:
            sums[AllReduce(("pp",), stages=stages, of_state=True)].append(name)
    return dict(sums)


def exchanges(step: StepGraph) -> tuple[list[Collective], list[Message]]:
    """The communication of all ranks, in one order."""
    launched = [ops.launched(node)[0] for node in step.nodes() if node.target is ops.launch]
    launched = [each for each in launched if not isinstance(each, HostCopy)]
    messages: list[Any] = [node.args[0] for node in step.nodes() if node.target is ops.send]
    return [*launched, *tied_sums(step), TOTALS], messages


def num_communicators(step: StepGraph) -> list[int]:
    """For each stage, those that a rank is a member of, for collectives and for links of the pipeline."""
    mesh, (collectives, messages) = step.target.mesh, exchanges(step)
    distinct, counts = set(collectives), []
    for stage in range(mesh.pp):
        rank = stage * mesh.stride("pp")
        groups = {each.communicator: each.members(mesh, rank) for each in distinct}
        links = {each for each in messages if stage in (each.source, each.destination)}
        counts.append(len(links) + sum(len(members) > 1 and rank in members for members in groups.values()))
    return counts
