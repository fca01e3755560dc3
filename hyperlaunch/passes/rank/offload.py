"""Keep weights, and what backward needs of each block, in the host's memory.

    y = f(w)                        y = f(to_device(w))
    h = f(x); ...; dx = g(h)        h = f(x); k = to_host(h); ...; dx = g(to_device(k))

A copy is a launch and a wait, at the edges of blocks, so `overlap` moves it as it does a collective.
"""

from collections import defaultdict
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hyperlaunch.config.collectives import HostCopy, ToDevice, ToHost
from hyperlaunch.graph.analysis.saved import is_forward, is_weight
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.ir.step import Label, StepGraph, When, label, num_bytes, state_name, stretches, value
from hyperlaunch.passes.base import GraphPass

_LEAST_BYTES = 4096  # less is not worth a copy


class Offload(GraphPass):
    name = "offload"
    requires = ("launch_and_wait",)

    def run(self, step: StepGraph) -> str:
        config, effects = step.target.config.offload, []
        if config.activations:
            size = sum(_offload_activations(graph, step.target.mesh.pp == 1) for graph in step.graphs)
            effects.append(f"{size / 2**20:.1f} MiB of each micro-batch wait on the host")
        if config.weights:
            effects.append(f"{sum(_fetch_weights(step, graph) for graph in step.graphs)} copies of weights")
        return "; ".join(effects)


def _fetch_weights(step: StepGraph, graph: Graph) -> int:
    count = 0
    for run in stretches(graph):
        readers: dict[When, dict[Node, list[Node]]] = defaultdict(lambda: defaultdict(list))
        for node in run:
            for source in node.all_input_nodes:
                spec = step.state.get(state_name(source) or "")
                if spec and spec.is_parameter and not spec.on_host:
                    readers[label(node).when][source].append(node)
        for when, users in readers.items():
            _read_copies(users, list(users), run[0], replace(label(run[0]), when=when, of_state=True))
            count += len(users)
    return count


def _offload_activations(graph: Graph, turns_at_once: bool) -> int:
    """With `turns_at_once`, backward begins as forward ends, so the last block's values stay."""
    runs = stretches(graph)
    run_of = {node: run for run in runs for node in run}
    blocks = [label(run[0]).unit for run in runs if label(run[0]).block]
    units = set(blocks) - ({max(blocks, default=0)} if turns_at_once else set())
    moves: dict[tuple[Node, Node], dict[Node, list[Node]]] = defaultdict(dict)
    for node in filter(_is_activation, run_of):
        readers = [user for user in node.users if not is_forward(user)]
        reading = {label(user).unit for user in readers}
        if len(reading) == 1 and reading <= units:
            reader_run = next(run for run in runs if any(run_of[user] is run for user in readers))
            moves[run_of[node][-1], reader_run[0]][node] = readers
    for (last, first), users in moves.items():
        at = [replace(label(node), when=When.EVERY, of_state=False) for node in (last, first)]
        on_host = [_on_host(value(node)) for node in users]
        _read_copies(users, _copy(ToHost(), list(users), on_host, last.next, at[0]), first, at[1])
    return sum(num_bytes(node) for users in moves.values() for node in users)


def _on_host(x: Any) -> Tensor:
    with x.fake_mode:
        return torch.empty_like(x, device="cpu")


def _is_activation(node: Node) -> bool:
    x = value(node)
    if (
        not is_forward(node)
        or label(node).when is not When.EVERY
        or effect(node) is Effect.VIEW
        or is_weight(node)
    ):
        return False
    return isinstance(x, Tensor) and x.is_floating_point() and num_bytes(node) >= _LEAST_BYTES


def _read_copies(users: dict[Node, list[Node]], on_host: list[Node], before: Node, at: Label) -> None:
    copies = _copy(ToDevice(of_state=at.of_state), on_host, list(map(value, users)), before, at)
    for (source, readers), copy in zip(users.items(), copies, strict=True):
        for reader in readers:
            reader.replace_input_with(source, copy)


def _copy(kind: HostCopy, inputs: list[Node], results: list[Tensor], before: Node, at: Label) -> list[Node]:
    graph, values = before.graph, tuple(results)
    with graph.inserting_before(before):
        launch = graph.call_function(ops.launch, (kind, inputs))  # type: ignore[arg-type]
        wait = graph.call_function(ops.wait, (launch,))
        items = [graph.call_function(getitem, (wait, index)) for index in range(len(inputs))]
    for node, result in zip((launch, wait, *items), (values, values, *values), strict=True):
        node.meta.update(val=result, label=at)
    return items
