"""Give each block a virtual stage of the pipeline, and mark the values that cross from one to the next.

    y = block1(block0(x))          y = block1(handoff(block0(x), 1))

This runs before differentiation, so that gradients cross at the same places, and a weight that two virtual
stages use gets a gradient in each. What depends on no parameter is not sent: `pipeline` computes it again.
"""

import itertools
from dataclasses import replace

from torch import Tensor
from torch.fx import Node

from hyperlaunch.config.schema.layout import check_depth
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.graph.analysis.cost import compute_seconds
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, remove_dead
from hyperlaunch.graph.ir.step import StepGraph, add_input, label, relabel, state_name, value, where
from hyperlaunch.passes.base import GraphPass

_FORWARD_SHARE = 1 / 3  # of the time, which is all that an op without a backward takes, as a teacher's do


class PlaceStages(GraphPass):
    name = "place_stages"

    def run(self, step: StepGraph) -> str:
        remove_dead(step.graph)
        calls = [node for node in step.nodes() if node.op == "call_function"]
        blocks = {label(node).unit: label(node).block for node in calls if label(node).block}
        check_depth(step.target.config, len(blocks))
        units = list(blocks)
        cuts = (
            [units[cut] for cut in step.target.cuts]
            or _named_cuts(step, blocks)
            or _balanced_cuts(step, calls, units)
        )
        for node in (*calls, step.graph.output_node()):
            relabel(node, virtual_stage=sum(label(node).unit >= cut for cut in cuts))
        _separate_state(step)
        for virtual_stage in range(1, len(cuts) + 1):
            _hand_off(step, virtual_stage)
        step.cuts = tuple(map(units.index, cuts))
        return f"virtual stages begin at {', '.join(blocks[cut] for cut in cuts)}"


def reads_another_virtual_stage(step: StepGraph, node: Node) -> bool:
    """Whether `node`, which a later pass added, needs a parameter or a handoff of another virtual stage."""
    virtual_stage = label(node).virtual_stage
    _, sources = trace_back([node], lambda n: n.op == "call_function" and n.target is not ops.handoff)
    for source in sources:
        name = state_name(source)
        if source.target is ops.handoff and label(source).virtual_stage != virtual_stage:
            return True
        if name and step.state[name].is_parameter:
            is_held = virtual_stage % step.target.mesh.pp in step.state[name].stages
            if not is_held or any(label(user).virtual_stage != virtual_stage for user in source.users):
                return True
    return False


def _named_cuts(step: StepGraph, blocks: dict[int, str]) -> list[int]:
    units = {block: unit for unit, block in reversed(blocks.items())}
    names, first = step.target.config.pp.cuts, next(iter(blocks.values()))
    for name in names:
        if name not in units:
            raise InputError(
                f"pp.cuts names {name}, which is not a block of the model.{did_you_mean(name, units)} "
                f"The blocks run from {first} to {blocks[max(blocks)]}."
            )
    cuts = [units[name] for name in names]
    if any(a >= b for a, b in itertools.pairwise([min(blocks), *cuts])):
        raise InputError(
            f"pp.cuts={list(names)} leaves a virtual stage without a block. Name rising blocks after {first}."
        )
    return cuts


def _balanced_cuts(step: StepGraph, calls: list[Node], blocks: list[int]) -> list[int]:
    """The cuts that make the slowest virtual stage fastest. What follows a block counts as part of it."""
    costs = dict.fromkeys(blocks, 0.0)
    owner = blocks[0]
    learns = set(filter(step.learns, step.graph.nodes))
    for node in calls:
        owner = label(node).unit if label(node).block else owner
        if any(x in learns for x in node.all_input_nodes):
            learns.add(node)
        costs[owner] += compute_seconds(node, step.target) * (1 if node in learns else _FORWARD_SHARE)
    ahead = [0.0, *itertools.accumulate(costs.values())]
    # best[n]: the highest cost, the sum of squares, and the cuts, for the first n blocks
    best: dict[int, tuple[float, float, list[int]]] = {
        n: (ahead[n], ahead[n] ** 2, []) for n in range(1, len(ahead))
    }
    for num_virtual_stages in range(2, step.target.config.pp.num_virtual_stages + 1):
        best = {
            n: min(
                (round(max(worst, ahead[n] - ahead[m]), 12), squares + (ahead[n] - ahead[m]) ** 2, [*cuts, m])
                for m, (worst, squares, cuts) in best.items()
                if m < n
            )
            for n in range(num_virtual_stages, len(ahead))
        }
    return [blocks[cut] for cut in best[len(blocks)][2]]


def _separate_state(step: StepGraph) -> None:
    num_stages = step.target.mesh.pp
    for node in step.graph.find_nodes(op="placeholder"):
        name = state_name(node)
        if name is None:
            continue
        spec, virtual_stages = step.state[name], sorted({label(user).virtual_stage for user in node.users})
        if not spec.is_parameter:
            spec.stages = tuple(range(num_stages))
            continue
        spec.stages = tuple(sorted({virtual_stage % num_stages for virtual_stage in virtual_stages})) or (0,)
        for virtual_stage in virtual_stages[1:]:
            own = add_input(step.graph, node.meta["input"], value(node))
            for user in [user for user in node.users if label(user).virtual_stage == virtual_stage]:
                user.replace_input_with(node, own)


def _hand_off(step: StepGraph, virtual_stage: int) -> None:
    calls = (node for node in step.graph.nodes if node.op == "call_function")
    first = next(node for node in calls if label(node).virtual_stage == virtual_stage)
    sent: set[Node] = set()
    for node in list(itertools.takewhile(lambda node: node is not first, step.graph.nodes)):
        name = state_name(node)
        is_source = (name and step.state[name].is_parameter) or effect(node) is Effect.RANDOM
        if not is_source and sent.isdisjoint(node.all_input_nodes):
            continue
        sent.add(node)
        later = [user for user in node.users if label(user).virtual_stage >= virtual_stage]
        if later and node.op != "placeholder":
            if not isinstance(value(node), Tensor):
                raise InputError(f"{where(node)}: a value that is no tensor crosses pp.cuts. Move the cut.")
            at = replace(label(first), recompute=False)
            crossed = step.insert(first, ops.handoff, node, virtual_stage, at=at)
            for user in later:
                user.replace_input_with(node, crossed)
