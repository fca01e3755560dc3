"""Find the blocks of a forward graph that repeat: alike ones, or a pattern of several, as in a hybrid.

Blocks are alike if they call the same ops with the same arguments, on tensors of the same layout. Each may
have parameters, terms and random keys of its own. It reads the block before it, and values that all share.
"""

import itertools
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import InputKind, Label, StepGraph, label, state_name, tensors, value

_LONGEST_PATTERN = 12  # blocks


@dataclass(eq=False)
class Block:
    """With what runs between it and the next one."""

    path: str
    units: range
    nodes: list[Node] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the state, the feeds and the terms that it alone has

    def moved_to(self, other: "Block", place: Label) -> Label:
        """The label of the node in `other` that has this one's place."""
        is_inside = f"{place.module}.".startswith(f"{self.path}.")
        return replace(
            place,
            unit=place.unit - self.units.start + other.units.start,
            block=other.path if place.block == self.path else place.block,
            module=other.path + place.module.removeprefix(self.path) if is_inside else place.module,
        )


Period = Sequence[Block]
Repeat = Sequence[Period]  # three or more alike periods in a row


def find_repeats(step: StepGraph) -> list[Repeat]:
    """They have no block in common. The first block and the last are in none: passes treat those apart."""
    blocks = _blocks(step)
    if len(blocks) < 5:
        return []
    kinds = _Describer(step, blocks).kinds()
    repeats, start = list[Repeat](), 1
    while start < len(blocks):
        counts = {length: _num_periods(kinds, start, length) for length in range(1, _LONGEST_PATTERN + 1)}
        length = max(counts, key=lambda length: length * (counts[length] - 2))
        if counts[length] < 3:
            start += 1
            continue
        stop = start + length * counts[length]
        repeats.append([blocks[first : first + length] for first in range(start, stop, length)])
        start = stop
    return repeats


def _num_periods(kinds: Sequence[int], start: int, length: int) -> int:
    count = 1
    while kinds[start + count * length :][:length] == kinds[start : start + length]:
        count += 1
    return count


def _blocks(step: StepGraph) -> list[Block]:
    calls = [node for node in step.graph.nodes if node.op == "call_function"]
    paths = dict(sorted({label(node).unit: label(node).block for node in calls if label(node).block}.items()))
    starts, end = list(paths), 1 + max((label(node).unit for node in calls), default=0)
    blocks = [Block(paths[start], range(start, stop)) for start, stop in itertools.pairwise([*starts, end])]
    for node in calls:
        if index := bisect_right(starts, label(node).unit):
            blocks[index - 1].nodes.append(node)
    return blocks


def arguments_of(node: Node, read: Callable[[Node], Any], names: Mapping[str, str]) -> tuple[Any, Any]:
    """With `read` of each input, and with the name of a gradient or a term replaced."""
    args, kwargs = map_arg((node.args, node.kwargs), read)
    if node.target in (ops.set_gradient, ops.add_loss):
        args = (args[0], *(names.get(str(name), name) for name in args[1:]))
    return args, kwargs


def layout_of(node: Node) -> list[Any]:
    return [(x.shape, x.stride(), x.storage_offset(), x.dtype, x.device) for x in tensors(value(node))]


def what_it_does(node: Node, read: Callable[[Node], Any], names: Mapping[str, str]) -> tuple[Any, ...]:
    arguments = map_aggregate(arguments_of(node, read, names), _exactly)
    marks = {key: mark for key, mark in node.meta.items() if key not in ("val", "label")}
    return node.target, arguments, layout_of(node), marks


def _exactly(x: Any) -> Any:
    """1 is not 1.0, and NaN is NaN."""
    return repr(x) if isinstance(x, float | bool) else x


class _Describer:
    """Gives the blocks their modules and names, and tells which are alike."""

    def __init__(self, step: StepGraph, blocks: list[Block]) -> None:
        self.step, self.blocks = step, blocks
        self.owner = {node: index for index, block in enumerate(blocks) for node in block.nodes}
        # From the block's end, since one that computes something for all later ones does so first.
        self.place = {node: at for block in blocks for at, node in enumerate(reversed(block.nodes))}
        # Blocks that are like no other. These are the ends of each stack, as a model and its teacher have.
        stacks = [None, *(block.path.rpartition(".")[0] for block in blocks), None]
        self.apart = {index for index in range(len(blocks)) if len(set(stacks[index : index + 3])) > 1}
        self._share_out_state()
        self._share_out_feeds_and_terms()
        self._set_apart()

    def kinds(self) -> list[int]:
        """A number for each block, which is the same for those that are alike."""
        first_of_kind: list[tuple[int, list[Any]]] = []
        kinds = list(range(len(self.blocks)))
        for index in kinds:
            if index not in self.apart:
                description = list(self._describe(index))
                kinds[index] = next((first for first, other in first_of_kind if other == description), index)
                if kinds[index] == index:
                    first_of_kind.append((index, description))
        return kinds

    def _share_out_state(self) -> None:
        index_of = {block.path: index for index, block in enumerate(self.blocks)}

        def holder(name: str) -> int | None:
            while name and name not in index_of:
                name = name.rpartition(".")[0]
            return index_of.get(name)

        for path in self.step.modules:
            if (index := holder(path)) is not None:
                self.blocks[index].modules.append(path)
        for name in self.step.state:
            if (index := holder(name)) is not None:
                self.blocks[index].names.append(name)
        for node in self.step.graph.find_nodes(op="placeholder"):
            if (index := holder(state_name(node) or "")) is not None:
                self.owner[node] = index

    def _share_out_feeds_and_terms(self) -> None:
        batch, readers = self.step.inputs, defaultdict(set)
        for node in self.step.graph.nodes:
            if node.target is ops.add_loss and node.args[1:]:
                readers[str(node.args[1])].add(self.owner.get(node))
            for source in node.all_input_nodes:
                if (read := source.meta.get("input")) and read.kind is InputKind.FEED:
                    readers[read.name].add(None if read.name in batch else self.owner.get(node))
        own = {name: index for name, (index, *others) in readers.items() if index is not None and not others}
        for name, index in own.items():
            self.blocks[index].names.append(name)
        for node in self.step.graph.find_nodes(op="placeholder"):
            if node.meta["input"].name in own:
                self.owner[node] = own[node.meta["input"].name]

    def _set_apart(self) -> None:
        """A block that runs twice or in pieces, or from which more is read than by the next one."""
        num_runs = Counter(block.path for block in self.blocks)
        for index, block in enumerate(self.blocks):
            if num_runs[block.path] > 1 or any(a.next is not b for a, b in itertools.pairwise(block.nodes)):
                self.apart.add(index)
        self.apart |= {index for node, index in self.owner.items() if not self._stays_near(node)}

    def _stays_near(self, node: Node) -> bool:
        index = self.owner[node]
        readers = (index,) if node.op == "placeholder" else (index, index + 1)
        return all(self.owner.get(user) in readers for user in node.users)

    def _describe(self, index: int) -> Iterator[Any]:
        step, block = self.step, self.blocks[index]
        names = {name: f"own {number}" for number, name in enumerate(block.names)}
        nowhere = Block("", range(0))

        def read(node: Node) -> Any:
            owner = self.owner.get(node)
            if owner is None or owner < index - 1 or (owner < index and not self._stays_near(node)):
                return node
            if node.op == "placeholder":
                return names.get(node.meta["input"].name, node), layout_of(node)
            return owner - index, self.place[node]

        yield len(block.units)
        for name in block.names:
            yield step.terms.get(name)
            if name in step.state:
                yield name.removeprefix(block.path), step.state[name]
        for path in block.modules:
            owned = {attribute: names.get(name, name) for attribute, name in step.modules[path].items()}
            yield path.removeprefix(block.path), owned, step.shards_with_weight[path]
        for node in block.nodes:
            yield what_it_does(node, read, names), block.moved_to(nowhere, label(node))
