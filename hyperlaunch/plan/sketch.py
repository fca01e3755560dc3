"""Rough time and memory for any layout, from the forward graph alone. It only picks what `search` plans."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from torch.fx import Node

from hyperlaunch.collectives import AllGather, AllReduce, Collective, Permute, ReduceScatter
from hyperlaunch.graph.analysis.cost import arithmetic_seconds, compute_seconds, exchange_seconds
from hyperlaunch.graph.analysis.saved import leaves_its_unit
from hyperlaunch.graph.ir.effects import Effect, base, effect, is_attention, is_heavy
from hyperlaunch.graph.ir.schedules import most_in_flight, schedule
from hyperlaunch.graph.ir.step import StepGraph, Target, label, num_bytes


@dataclass(frozen=True)
class Guess:
    step_s: float
    peak_bytes: float


class Sketch:
    """Totals for one sequence, from a step that was captured with micro-batches of one."""

    def __init__(self, step: StepGraph, num_moments: int, keeps_copy: bool) -> None:
        calls = [
            node for node in step.nodes() if node.op == "call_function" and effect(node) is not Effect.VIEW
        ]
        inside = [node for node in calls if label(node).block]
        heavy = [node for node in inside if is_heavy(node)]
        self.num_moments, self.keeps_copy = num_moments, keeps_copy
        self.num_blocks = max(len({label(node).unit for node in inside}), 1)
        self.num_calls = len(calls)
        self.blocks_s = sum(compute_seconds(node, step.target) for node in inside)
        self.heavy_s = sum(arithmetic_seconds(node, step.target) for node in heavy)
        self.rest_s = sum(compute_seconds(node, step.target) for node in calls) - self.blocks_s
        self.attention_s = sum(arithmetic_seconds(node, step.target) for node in heavy if is_attention(node))
        self.keys = sum(
            num_bytes(x) for node in heavy if is_attention(node) for x in node.all_input_nodes[1:3]
        )
        read = {base(x) for node in heavy for x in node.all_input_nodes if base(x).op != "placeholder"}
        self.kept = {
            "none": _total({*read, *heavy}),
            "selective": _total(set(heavy)),
            "full": _total({node for node in inside if leaves_its_unit(node)}),
        }
        sizes: dict[bool, list[int]] = defaultdict(list)
        for spec in step.state.values():
            sizes[spec.trainable].append(math.prod(spec.shape))
        self.trainable, self.frozen = sum(sizes[True]), sum(sizes[False])
        self.largest = max([0, *sizes[True], *sizes[False]])

    def guess(self, target: Target) -> Guess:
        return Guess(self._seconds(target), self._bytes(target))

    def _bytes(self, target: Target) -> float:
        config, mesh, itemsize = target.config, target.mesh, target.dtype.itemsize
        trainable, frozen = (count / (mesh.pp * mesh.tp) for count in (self.trainable, self.frozen))
        num_shards = mesh.fsdp * mesh.cp if config.fsdp.enabled else 1
        state = (4 * trainable * (1 + self.num_moments) + itemsize * frozen) / num_shards
        state *= 1 + self.keeps_copy
        gradients = 4 * trainable / (1 if _reduces_once(target) else num_shards)
        gathered = itemsize * (trainable * (num_shards > 1 or itemsize < 4) + frozen * (num_shards > 1))
        share = target.batch.micro_batch_size / (mesh.tp * mesh.cp)
        in_flight = _in_flight(config.pp.schedule, mesh.pp, config.pp.chunks, target.num_micro_batches)
        kept = share * self.kept[config.recompute.policy] * in_flight
        kept = min(kept, 2**20 * (config.recompute.budget_mb or math.inf))
        passing = 2 * share * self.kept["none"] / self.num_blocks + (itemsize + 4) * self.largest / mesh.tp
        held = kept + gathered * (not config.fsdp.reshard_after_forward)
        # With one micro-batch, gradients appear as activations go.
        return state + passing + (held + gradients if target.num_micro_batches > 1 else max(held, gradients))

    def _seconds(self, target: Target) -> float:
        config, mesh, hardware = target.config, target.mesh, target.hardware
        count, policy = target.num_micro_batches, config.recompute.policy
        share = target.batch.micro_batch_size / (mesh.tp * mesh.cp)
        redone = {"none": 0.0, "selective": self.blocks_s - self.heavy_s, "full": self.blocks_s}[policy]
        blocks_s, rest_s = share * (3 * self.blocks_s + redone), 3 * share * self.rest_s
        # Whatever its size, a micro-batch reads the weights, and adds to the gradients.
        traffic = (3 * target.dtype.itemsize + 12 * (count > 1)) * self.trainable / mesh.tp
        blocks_s += traffic / (1e9 * hardware.memory_gb_per_s)
        if hardware.device == "cpu":
            blocks_s += 3e-6 * hardware.op_us * self.num_calls
            blocks_s += 3 * share * self.attention_s * (mesh.cp > 1)  # a mask does not skip the upper half
        between = target.batch.micro_batch_size * self.kept["full"] / self.num_blocks
        num_exchanges = self.num_blocks * {"none": 8, "selective": 10, "full": 12}[policy]
        blocks_s += num_exchanges * _exchange(AllGather, ("tp",), between / mesh.cp, target)
        keys = target.batch.micro_batch_size * self.keys / (self.num_blocks * mesh.tp)
        blocks_s += 3 * self.num_blocks * _exchange(AllGather, ("cp",), keys, target)

        virtual_stages, block_s = config.pp.num_virtual_stages, blocks_s / self.num_blocks
        piece_s = max(
            math.ceil((blocks_s + rest_s) / virtual_stages / block_s - 0.5) * block_s, block_s + rest_s
        )
        turn_s = max(
            piece_s + (config.pp.chunks - 1) * (blocks_s + rest_s - piece_s) / max(virtual_stages - 1, 1),
            (blocks_s + rest_s) / mesh.pp,
        )
        turn_s += 2 * config.pp.chunks * _exchange(Permute, ("pp",), between / (mesh.tp * mesh.cp), target)
        idle = (mesh.pp - 1) / config.pp.chunks * (0.5 if config.pp.schedule == "zero_bubble" else 1)
        compute_s, state_s = turn_s * (count + idle), self._state_seconds(target)
        num_shards = mesh.pp * mesh.tp * (mesh.fsdp * mesh.cp if config.fsdp.enabled else 1)
        update_s = (
            4 * (4 + 2 * self.num_moments) * self.trainable / num_shards / (1e9 * hardware.memory_gb_per_s)
        )
        # On GPUs only the first gather and the last reduction are exposed, until the wire is the bottleneck.
        hidden_s = (
            min(0.9 * state_s, compute_s) if hardware.device == "cuda" and config.overlap.enabled else 0
        )
        return compute_s + state_s - hidden_s + update_s

    def _state_seconds(self, target: Target) -> float:
        mesh, fsdp, count = target.mesh, target.config.fsdp, target.num_micro_batches
        weights = target.dtype.itemsize * (self.trainable + self.frozen) / (mesh.pp * mesh.tp)
        gradients = 4 * self.trainable / (mesh.pp * mesh.tp)
        if not fsdp.enabled:
            return _exchange(AllReduce, ("replica", "cp"), gradients, target)
        axes = ("fsdp", "cp")
        return (
            _exchange(AllGather, axes, weights, target) * (2 * count if fsdp.reshard_after_forward else 1)
            + _exchange(ReduceScatter, axes, gradients, target) * (1 if _reduces_once(target) else count)
            + _exchange(AllReduce, ("replica",), gradients / mesh.size(axes), target)
        )


@cache
def _in_flight(name: str, num_stages: int, num_chunks: int, count: int) -> float:
    """What the first stage keeps for backward, in micro-batches of the whole model."""
    first = schedule(name if num_stages > 1 else "1f1b", num_stages, num_chunks, count)[0]
    return most_in_flight(first) / (num_stages * num_chunks)


def _reduces_once(target: Target) -> bool:
    return target.config.fsdp.reduces_once and target.num_micro_batches > 1


def _exchange(kind: type[Collective], axes: tuple[str, ...], size: float, target: Target) -> float:
    return exchange_seconds(kind(axes), size, target) if target.mesh.size(axes) > 1 else 0.0


def _total(nodes: set[Node]) -> int:
    return sum(map(num_bytes, nodes))
