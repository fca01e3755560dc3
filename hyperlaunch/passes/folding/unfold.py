"""Write the blocks that `fold` left out, as copies of the lowered ones.

    forward 1; forward 30; ...          forward 1; forward 2; ...; forward 30; ...
    backward 30; backward 1             backward 30; ...; backward 2; backward 1

First it checks that the passes treated the first period and the last alike. A copy then reads the copy
before it where the last reads the first, and the copy after it where the first reads the last.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from torch.fx import Node

from hyperlaunch.graph.ir.folded import NeedsEveryBlock
from hyperlaunch.graph.ir.step import Input, Label, StepGraph, add_input, label, value
from hyperlaunch.passes.folding.repeats import Period, Repeat, arguments_of, layout_of, what_it_does


def unfold(folded: StepGraph, repeats: Sequence[Repeat], whole: StepGraph) -> None:
    """In place. `whole` is the step that was folded."""
    by_unit: dict[int, list[tuple[int, Node]]] = {}
    for position, node in enumerate(folded.graph.nodes):
        if node.op == "call_function":
            by_unit.setdefault(label(node).unit, []).append((position, node))

    def nodes_of(period: Period) -> list[Node]:
        placed = [each for block in period for unit in block.units for each in by_unit.get(unit, ())]
        return [node for _, node in sorted(placed, key=lambda each: each[0])]

    copiers = [_Copier(folded, each, nodes_of(each[0]), nodes_of(each[-1])) for each in repeats]
    for copier in copiers:
        copier.copy_state()
        copier.copy_nodes()
    folded.state = {name: folded.state[name] for name in whole.state}
    folded.modules = whole.modules


def _require(is_alike: bool) -> None:
    if not is_alike:
        raise NeedsEveryBlock


class _Move:
    """From the names and the labels of one period to those of another."""

    def __init__(self, source: Period, destination: Period) -> None:
        pairs = list(zip(source, destination, strict=True))
        self.names = {old: new for a, b in pairs for old, new in zip(a.names, b.names, strict=True)}
        self._labellers = {unit: cache(partial(a.moved_to, b)) for a, b in pairs for unit in a.units}

    def label(self, node: Node) -> Label:
        place = label(node)
        return self._labellers[place.unit](place)

    def input(self, node: Node) -> Input:
        name, *followers = (self.names[name] for name in node.meta["input"].names)
        return Input(node.meta["input"].kind, name, tuple(followers))


class _Copier:
    def __init__(self, step: StepGraph, repeat: Repeat, first: list[Node], last: list[Node]) -> None:
        """`first` and `last` are the lowered nodes of those periods."""
        _require(len(first) == len(last))
        self.step, self.repeat, self.first, self.last = step, repeat, first, last
        self.to_last, self.moves = _Move(repeat[0], repeat[-1]), [_Move(repeat[0], x) for x in repeat[1:-1]]
        self.in_last, self.in_first = dict(zip(first, last, strict=True)), dict(zip(last, first, strict=True))
        placeholders = step.graph.find_nodes(op="placeholder")
        self.own_inputs = [node for node in placeholders if node.meta["input"].name in self.to_last.names]
        # What the first period reads from its neighbours, each with its own node of the same role.
        self.from_before: dict[Node, Node] = {}
        self.from_after: dict[Node, Node] = {}
        self._check_state()
        self._compare_nodes()
        self._check_readers()
        self.runs = self._runs()

    def _check_state(self) -> None:
        state, names = self.step.state, self.to_last.names
        _require(all(state.get(name) == state.get(other) for name, other in names.items()))
        _require(all(user in self.in_last for node in self.own_inputs for user in node.users))
        for blocks in zip(*self.repeat, strict=True):
            for paths in zip(*(block.modules for block in blocks), strict=True):
                for pattern in self.step.parallel_plan:  # It may name single blocks.
                    _require(len({fnmatchcase(path, pattern) for path in paths}) == 1)

    def _compare_nodes(self) -> None:
        first, first_reads = _describe(self.first, self.to_last.names)
        last, last_reads = _describe(self.last, {})
        _require(first == last and all(self.to_last.label(a) == label(b) for a, b in self.in_last.items()))
        for a, b in zip(first_reads, last_reads, strict=True):
            _require(layout_of(a) == layout_of(b))
            if a in self.own_inputs:
                _require(self.to_last.input(a) == b.meta.get("input"))
            elif a in self.in_first:
                _require(b not in self.in_last)
                self.from_after[a] = self.in_first[a]
            elif b in self.in_last:
                self.from_before[a] = b
            else:
                _require(a is b)

    def _check_readers(self) -> None:
        """A node outside may read from a period only what the other period reads from its twin."""
        handed_on, handed_back = set(self.from_before.values()), set(self.from_after.values())
        for a, b in self.in_last.items():
            for node, allowed in ((a, handed_back), (b, handed_on)):
                is_inside = all(user in self.in_last or user in self.in_first for user in node.users)
                _require(is_inside or a in allowed)

    def _runs(self) -> list[tuple[list[Node], bool]]:
        """The first period's nodes, in runs. With each, whether the last's come after it or before it."""
        runs = [[self.first[0]]] if self.first else []
        for before, node in itertools.pairwise(self.first):
            if before.next is node and self.in_last[before].next is self.in_last[node]:
                runs[-1].append(node)
            else:
                runs.append([node])
        ascends = [run[-1].next is self.in_last[run[0]] for run in runs]
        _require(
            all(up or self.in_last[run[-1]].next is run[0] for run, up in zip(runs, ascends, strict=True))
        )
        return list(zip(runs, ascends, strict=True))

    def copy_state(self) -> None:
        state, joined = self.step.state, self.step.joined
        own = [names for names in joined if names[0] in self.to_last.names]
        for move in self.moves:
            state |= {new: replace(state[old]) for old, new in move.names.items() if old in state}
        end = joined.index(own[-1]) + 1 if own else 0
        joined[end:end] = [tuple(move.names[name] for name in names) for move in self.moves for names in own]

    def copy_nodes(self) -> None:
        graph, moves = self.step.graph, self.moves
        # For each period, its node for each of the first one's.
        periods = [{node: node for node in self.first}]
        periods += [{x: add_input(graph, move.input(x), value(x)) for x in self.own_inputs} for move in moves]
        periods.append(self.in_last)

        def read(index: int, source: Node) -> Node:
            if source in self.from_before:
                return periods[index - 1][self.from_before[source]]
            if source in self.from_after:
                return periods[index + 1][self.from_after[source]]
            return periods[index].get(source, source)

        for run, ascends in self.runs:
            with graph.inserting_before(self.in_last[run[0]] if ascends else run[0]):
                for index in range(1, len(moves) + 1)[:: 1 if ascends else -1]:
                    move, reader = moves[index - 1], partial(read, index)
                    for node in run:
                        args, kwargs = arguments_of(node, reader, move.names)
                        copy = periods[index][node] = graph.create_node(node.op, node.target, args, kwargs)
                        copy.meta.update(node.meta, label=move.label(node))
        for node in self.from_before.values():
            node.replace_all_uses_with(periods[-2][node], self.in_first.__contains__)
        for twin, node in self.from_after.items():
            twin.replace_all_uses_with(periods[1][node], self.in_last.__contains__)


def _describe(nodes: list[Node], names: dict[str, str]) -> tuple[list[Any], list[Node]]:
    """What the nodes do, and what they read from outside, in order of first use."""
    numbers, outside = {node: number for number, node in enumerate(nodes)}, dict[Node, int]()

    def read(node: Node) -> Any:
        return ("own", numbers[node]) if node in numbers else ("read", outside.setdefault(node, len(outside)))

    return [what_it_does(node, read, names) for node in nodes], list(outside)
