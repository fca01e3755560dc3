"""Tag what the policy and the budget do not keep, then repeat every tagged node where backward needs it.

    h = f(x); ...; dx = g(h)          h = f(x); ...; dx = g(f(x))

Random ops are pure functions here, so they repeat their numbers. One that draws from torch's generator is
never repeated. Each stage may get a budget from `plan/estimate.py`. `recompute.policy=auto` spends it on
activations, and `fsdp.reshard_after_forward=auto` on weights that stay gathered.

Keeping only each block's input is from Chen et al. (2016, arXiv:1604.06174), and choosing what to keep by
its cost is selective recomputation (Korthikanti et al., 2022, arXiv:2205.05198).
"""

import heapq
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

from torch.fx import Node

from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis import savings
from hyperlaunch.graph.analysis.saved import (
    forward_units,
    gathers_a_weight,
    is_forward,
    is_recomputed,
    is_weight,
    saved_values,
    trace_back,
)
from hyperlaunch.graph.analysis.savings import Saving, activation_bytes, is_candidate
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, remove_dead
from hyperlaunch.graph.ir.op_table import is_compute_bound
from hyperlaunch.graph.ir.schedules import actions_of, most_in_flight
from hyperlaunch.graph.ir.step import SavedActivations, StepGraph, label, relabel, stretches
from hyperlaunch.passes.base import GraphPass
from hyperlaunch.passes.joint.reshard_after_forward import keep_gathered


class Recompute(GraphPass):
    name = "recompute"
    requires = ("fsdp",)

    def run(self, step: StepGraph) -> str:
        target, config = step.target, step.target.config.recompute
        has_budgets = config.policy == "auto" and bool(target.budgets)  # Without them, it keeps the least.
        if config.policy != "none" and not has_budgets:
            for node in step.nodes():
                if is_candidate(node) and (config.policy != "selective" or not _is_worth_keeping(node)):
                    relabel(node, recompute=True)
        is_auto = bool(target.config.chosen_by_memory)
        is_limited = target.training and (is_auto or config.budget_mb is not None)
        forward = forward_units(step.nodes()) if is_limited else []
        for index, actions in enumerate(actions_of(target) if is_limited else ()):
            runs = [run for run in forward if label(run[0]).virtual_stage % target.mesh.pp == index]
            stage = _Stage(step, runs, most_in_flight(actions) / target.config.pp.chunks)
            if config.budget_mb is not None:
                stage.limit(config.budget_mb)
            if target.budgets:
                stage.spend(target.budgets[index])
            if is_auto:
                step.kept.append(
                    SavedActivations(stage.activation_bytes() + stage.gathered_bytes, stage.choices())
                )
        kept = activation_bytes(saved_values(step.nodes()))
        count = _repeat_in_backward(step)
        return f"{count} ops repeated; {kept / 2**20:.1f} MiB kept for each micro-batch"


def _is_worth_keeping(node: Node) -> bool:
    """Matmuls and attention; and a reduction, which stands for the matmul whose terms it sums."""
    if node.target is operator.getitem:
        return _is_worth_keeping(first_input(node))
    if node.target in ops.COLLECTIVES:
        return not ops.collective_of(node).is_gather
    return is_compute_bound(node)


class _Stage:
    """The forward units of one stage of the pipeline."""

    def __init__(self, step: StepGraph, runs: list[list[Node]], num_in_flight: float) -> None:
        self._step, self._num_in_flight, self.gathered_bytes = step, num_in_flight, 0.0
        self._runs = runs

    def activation_bytes(self) -> float:
        return activation_bytes(saved_values(itertools.chain(*self._runs))) * self._num_in_flight

    def limit(self, budget_mb: float) -> None:
        kept = _save(self.activation_bytes(), budget_mb * 2**20, self._savings_of_activations())
        if kept > budget_mb * 2**20:
            raise InputError(
                f"recompute.budget_mb={budget_mb:g} is less than the {kept / 2**20:.2f} MiB "
                "that stay when all else is recomputed. Use that much, or a smaller train.micro_batch_size."
            )

    def spend(self, budget: float) -> None:
        """Of what the config leaves open, keep the activations and weights that save the most time."""
        target = self._step.target
        weights: list[Saving] = []
        for _, group in itertools.groupby(self._runs, lambda run: label(run[0]).virtual_stage):
            runs = list(group) if target.config.reshards_by_memory else []
            found = (savings.of_weights(run, run is runs[0] or run is runs[-1], target) for run in runs)
            weights += filter(None, found)
        for saving in weights:
            for node in saving.nodes:
                relabel(node, recompute=False)
        most = self.activation_bytes() + sum(saving.num_bytes for saving in weights)
        activations = self._savings_of_activations() if target.config.recompute.policy == "auto" else []
        _save(most, budget, [sorted(weights, key=operator.attrgetter("price")), *activations])
        for saving in weights:
            if not label(saving.nodes[0]).recompute:
                keep_gathered(self._step, saving.nodes)
                self.gathered_bytes += saving.num_bytes

    def _savings_of_activations(self) -> list[Iterable[Saving]]:
        return [savings.of_activations(run, self._num_in_flight, self._step.target) for run in self._runs]

    def choices(self) -> str:
        """In words, for each set of blocks that are treated alike."""
        alike = defaultdict(list)
        for run in self._runs:
            if label(run[0]).block:
                alike[_choice(run)].append(label(run[0]).block)
        return "; ".join(f"{_names(blocks, self._step.blocks)}: {choice}" for choice, blocks in alike.items())


def _save(kept: float, budget: float, offers: Sequence[Iterable[Saving]]) -> float:
    """Take the cheapest savings until `kept` is within the budget. Gives what is then kept.

    Each of `offers` has its cheapest first.
    """
    cheapest = heapq.merge(*offers, key=operator.attrgetter("price"))
    while kept > budget and (saving := next(cheapest, None)):
        for node in saving.nodes:
            relabel(node, recompute=True)
        kept -= saving.num_bytes
    return kept


def _names(blocks: list[str], in_order: Sequence[str]) -> str:
    """As in `layers.0 to 4, 21`."""
    runs = itertools.groupby(enumerate(blocks), lambda pair: in_order.index(pair[1]) - pair[0])
    names = [[block for _, block in run] for _, run in runs]
    text = ", ".join(" to ".join(dict.fromkeys([run[0], run[-1]])) for run in names)
    prefix = "".join(blocks[0].rpartition(".")[:2])
    return text.replace(f" {prefix}", " ")


def _choice(block: list[Node]) -> str:
    products = [node for node in block if is_compute_bound(node) and node.target is not operator.getitem]
    read_in_backward = [x for x in block if any(not is_forward(user) for user in x.users)]
    repeated, _ = trace_back(read_in_backward, is_recomputed)
    count = len(set(products).intersection(repeated))
    gathers = [node for node in block if gathers_a_weight(node)]
    stays = ", weights stay gathered" * (bool(gathers) and not any(map(is_recomputed, gathers)))
    return f"{count} of {len(products)} matmuls and attentions repeated{stays}"


def _to_repeat(reader: Node, copies: dict[Node, Node]) -> list[Node]:
    return trace_back(reader.all_input_nodes, lambda node: node not in copies and is_recomputed(node))[0]


def _copy(node: Node, copies: dict[Node, Node]) -> Node:
    return node.graph.node_copy(node, lambda source: copies.get(source, source))


def _repeat_in_backward(step: StepGraph) -> int:
    """Each backward block gets its own copies. Parameters' gathers go to its start, the rest to first use."""
    graph, count = step.graph, 0
    order = {node: index for index, node in enumerate(graph.nodes)}
    for run in stretches(graph):
        if is_forward(run[0]):
            continue
        copies: dict[Node, Node] = {}
        start, here = run[0], label(run[0])
        moved = cache(
            partial(
                replace, unit=here.unit, block=here.block, phase=here.phase, virtual_stage=here.virtual_stage
            )
        )
        for reader in run:
            for node in sorted(_to_repeat(reader, copies), key=order.__getitem__):
                is_gather = effect(node) is Effect.COLLECTIVE and is_weight(node)
                with graph.inserting_before(start if is_gather else reader):
                    copy = copies[node] = _copy(node, copies)
                if reader is start and not is_gather:
                    start = copy
                copy.meta["label"] = moved(label(node))
                count += effect(node) is not Effect.VIEW
            for node in reader.all_input_nodes:
                if node in copies:
                    reader.replace_input_with(node, copies[node])
    remove_dead(graph, also=(Effect.COLLECTIVE,))
    return count
