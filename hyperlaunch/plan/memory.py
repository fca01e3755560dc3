"""A rank's tensor memory, by replaying its program as the executor and the transports would run it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple, cast

import numpy as np
from torch.fx import Node

from hyperlaunch.config.collectives import ToHost
from hyperlaunch.graph.analysis.saved import is_weight
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input
from hyperlaunch.graph.ir.program import Turn, donated, lasts_the_step
from hyperlaunch.graph.ir.step import StateSpec, StepGraph, tensors, value
from hyperlaunch.optim.footprint import Footprint
from hyperlaunch.plan.allocator import Request, pool_bytes, reserved_bytes
from hyperlaunch.plan.kernels import Kernels

KINDS = ("weights", "optimizer", "gradients", "gathered", "activations", "checkpoint")
_HOST = "host"


@dataclass(slots=True, eq=False)
class _Buffer:
    size: int
    kind: str  # may change: a result is known for a gradient once it is summed or reduced
    born: int
    died: int | None = None
    num_holders: int = 0
    pool: object = None  # the communicator whose symmetric memory it lies in


Buffers = Sequence[_Buffer]


class Memory(NamedTuple):
    by_kind: np.ndarray  # bytes of each of KINDS, at the height of each instruction and then of the update
    reserved_bytes: int | None  # what a GPU's allocator takes for them
    host_bytes: int  # what the keys of `offload` pin


def memory_over_step(
    step: StepGraph, stage: int, turns: Sequence[Turn], kernels: Kernels, update: Footprint, keeps_copy: bool
) -> Memory:
    replay = _Replay(step, kernels, 1 + max(turn.action.micro_batch for turn in turns))
    for turn in turns:
        replay.run(turn)
    replay.hold(replay.sending, -1)
    replay.hold(replay.hold([replay.new(update.scratch, "optimizer")]), -1)
    changes = np.zeros((replay.now + 2, len(KINDS) + 1), dtype=np.int64)
    for buffer in replay.buffers:
        column = (*KINDS, _HOST).index(buffer.kind)
        changes[buffer.born, column] += buffer.size
        changes[-1 if buffer.died is None else buffer.died + 1, column] -= buffer.size
    batch, on_host = step.target.batch, step.target.config.offload.weights
    row_bytes = sum(row.dtype.itemsize * math.prod(row.shape) for row in step.inputs.values())
    constants = sum((c.values[0] if c.axes else c.values).nbytes for c in step.constants.values())
    held = [spec for spec in step.state.values() if stage in spec.stages or not spec.is_parameter]
    weights = sum(shard_bytes(step, spec) for spec in held)
    offloaded = sum(
        shard_bytes(step, spec) for spec in held if spec.on_host or (spec.is_parameter and on_host)
    )
    inputs = row_bytes * len(batch.rows(step.target.mesh, 0)) + constants
    copy = _saved_bytes(step, stage, update) if keeps_copy else 0
    changes[0] += (weights - offloaded, update.device, 0, 0, inputs, copy, offloaded + update.host)
    fixed, sizes = weights - offloaded + update.device + inputs, changes[:-1].cumsum(0)
    reserved = None
    if replay.on_gpu:
        reserved = reserved_bytes(fixed, replay.requests) + sum(map(pool_bytes, replay.pools.values()))
    return Memory(sizes[:, :-1], reserved, int(sizes[:, -1].max()))


def _saved_bytes(step: StepGraph, stage: int, update: Footprint) -> int:
    """Of the ranks that hold the same shard, the first saves it."""
    saved = [spec for spec in step.state.values() if spec.persistent and spec.stages[0] == stage]
    trainable = sum(shard_bytes(step, x) for x in step.state.values() if x.trainable and stage in x.stages)
    moments = update.saved / max(trainable, 1)
    return int(sum(shard_bytes(step, spec) * (1 + moments * spec.trainable) for spec in saved))


def shard_bytes(step: StepGraph, spec: StateSpec) -> int:
    shape, dtype = spec.stored(step.target.mesh)
    return math.prod(shape) * dtype.itemsize


class _Replay:
    def __init__(self, step: StepGraph, kernels: Kernels, num_micro_batches: int) -> None:
        self.target, self.kernels, self.num_micro_batches = step.target, kernels, num_micro_batches
        self.on_gpu = step.target.hardware.device == "cuda"
        self.now = 0
        self.buffers: list[_Buffer] = []
        self.requests: list[Request] = []
        self.pools: dict[object, list[Request]] = defaultdict(list)
        self.sending: Buffers = ()
        self.lasting = {node for node in step.nodes() if node.op == "call_function" and lasts_the_step(node)}
        self.shared: dict[Node, Buffers] = {}
        self.batches: dict[int, dict[Node, Buffers]] = defaultdict(dict)
        self.values = self.batches[0]
        self.sums: dict[Node, Buffers] = {}
        self.num_summed: Counter[Node] = Counter()
        self.gradients: set[str] = set()
        self.sizes: dict[Node, list[int]] = {}

    def run(self, turn: Turn) -> None:
        for action, node in turn.posts if self.on_gpu else ():
            self.batches[action.micro_batch][node] = self.hold(self.results_of(node))
        self.values = self.batches[turn.action.micro_batch]
        for instruction in turn.instructions:
            node = instruction.node
            if node not in self.values:
                (self.shared if node in self.lasting else self.values)[node] = self.hold(self.call(node))
            for dead in instruction.frees:
                self.hold((self.shared if dead in self.lasting else self.values).pop(dead), -1)
            self.now += 1

    def call(self, node: Node) -> Buffers:
        """The memory that the node's value keeps. One that gives several tensors lists theirs first."""
        target = node.target
        if (
            effect(node) is Effect.VIEW
            or target is ops.add_rows
            or (target in (ops.add_product, ops.put_product) and node.args[0])
        ):
            return self.read(first_input(node))
        if target is getitem:
            return self.read(first_input(node))[cast(int, node.args[1]) :][:1]
        if target is ops.launch:
            inputs = self.inputs_of(node)
            return [*self.exchanged(node, inputs), *inputs] if self.on_gpu else inputs
        if target is ops.wait:
            launch = first_input(node)
            held = self.read(launch)
            return held[: len(value(node))] if self.on_gpu else self.exchanged(launch, held)
        if target is ops.send:
            if self.on_gpu:  # NCCL's tensors are let go when a later send finds them delivered
                earlier, self.sending = self.sending, self.hold(self.inputs_of(node))
                self.hold(earlier, -1)
            return ()
        if target is ops.set_gradient:
            gradient, name = _as_gradients(self.read(first_input(node))), str(node.args[1])
            self.hold(() if name in self.gradients else gradient)
            self.gradients.add(name)
            return ()
        if target in (ops.accumulate, ops.accumulate_product):
            return self.accumulate(node)
        work, kind = self.kernels.work(node), "gradients" if target is ops.add_product else "activations"
        if work.passing_bytes:
            self.buffers.append(_Buffer(work.passing_bytes, "activations", self.now, self.now))
        if target is ops.region:  # It takes its results' memory in between that of its own values.
            results = [_Buffer(size, kind, self.now) for size in self.sizes_of(node)]
            self.buffers += results
        else:
            results = [*self.results_of(node, "gathered" if is_weight(node) else kind)]
        self.requests += [(block if block < 0 else results[block], size) for block, size in work.requests]
        return results

    def accumulate(self, node: Node) -> Buffers:
        term = _as_gradients(self.read(first_input(node))) if node.target is ops.accumulate else None
        if node not in self.sums:
            self.sums[node] = self.hold(self.results_of(node, "gradients") if term is None else term)
        self.num_summed[node] += 1
        if self.num_summed[node] == self.num_micro_batches:
            for buffer in self.sums[node]:
                buffer.num_holders -= 1  # the node's value is about to hold it
        return self.sums[node]

    def inputs_of(self, node: Node) -> Buffers:
        """One buffer for each tensor. A parameter's is counted already, so it gets an empty one."""
        what, inputs = ops.launched(node)
        held = [(self.read(x) or [self.new(0, "weights")])[0] for x in inputs]
        return (
            _as_gradients(held)
            if node.target is ops.launch and what.of_state and not what.is_gather
            else held
        )

    def exchanged(self, launch: Node, held: Buffers) -> Buffers:
        collective, inputs = ops.launched(launch)
        kind = "gathered" if collective.is_gather else "gradients"
        sizes, kind = self.sizes_of(launch), kind if collective.of_state else "activations"
        kind = _HOST if isinstance(collective, ToHost) else kind
        may_overwrite = collective.works_in_place and (
            self.on_gpu or self.target.mesh.size(collective.axes) == 2
        )
        is_symmetric = self.target.config.fsdp.symmetric_memory and collective.gathers_weights
        pool = collective.communicator if is_symmetric else None
        return [
            buffer if may_overwrite and is_donated else self.new(size, kind, pool)
            for is_donated, buffer, size in zip(donated(inputs), held, sizes, strict=True)
        ]

    def read(self, node: Node) -> Buffers:
        return self.values.get(node) or self.shared.get(node, ())

    def results_of(self, node: Node, kind: str = "activations") -> Buffers:
        return [self.new(size, kind) for size in self.sizes_of(node)]

    def sizes_of(self, node: Node) -> list[int]:
        if node not in self.sizes:
            result: Any = value(node)
            parts = result if isinstance(result, tuple | list) else [result]
            self.sizes[node] = [sum(x.numel() * x.itemsize for x in tensors(part)) for part in parts]
        return self.sizes[node]

    def new(self, size: int, kind: str, pool: object = None) -> _Buffer:
        self.buffers.append(_Buffer(size, kind, self.now, pool=pool))
        if kind != _HOST:
            self.request(self.buffers[-1], size)
        return self.buffers[-1]

    def request(self, buffer: _Buffer, size: int) -> None:
        (self.requests if buffer.pool is None else self.pools[buffer.pool]).append((buffer, size))

    def hold(self, buffers: Buffers, change: int = 1) -> Buffers:
        for buffer in buffers:
            buffer.num_holders += change
            buffer.died = None if buffer.num_holders else self.now
            if not buffer.num_holders:
                self.request(buffer, 0)
        return buffers


def _as_gradients(buffers: Iterable[_Buffer]) -> Buffers:
    for buffer in (buffers := list(buffers)):
        buffer.kind = "gradients"
    return buffers
