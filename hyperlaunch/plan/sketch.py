"""Rough time and memory for any layout, from the forward graph alone. It only picks what `search` plans.

    step   = (micro-batches + pipeline bubble) x a stage's time + exposed parameter traffic + update
    memory = shards of weights and moments + what backward needs kept + gradients + the running block

The formulas follow the accounts of ZeRO (Rajbhandari et al., 2020, arXiv:1910.02054) for state, and of
Narayanan et al. (2021, arXiv:2104.04473) for pipelines and tensor parallelism.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from torch.fx import Node

from hyperlaunch.compat import tree_leaves
from hyperlaunch.config.collectives import AllGather, AllReduce, AllToAll, Collective, Permute, ReduceScatter
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.analysis.cost import arithmetic_seconds, compute_seconds, exchange_seconds
from hyperlaunch.graph.analysis.saved import leaves_its_unit, trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, base, effect
from hyperlaunch.graph.ir.op_table import is_attention, is_compute_bound
from hyperlaunch.graph.ir.schedules import most_in_flight, schedule
from hyperlaunch.graph.ir.step import CompileSpec, StepGraph, label, num_bytes, state_name, value

_FP32 = 4  # bytes of a master weight, a gradient or a moment
_FORWARD_AND_BACKWARD = 3  # times the cost of forward
# A block's collectives along tp: four in forward and four in backward, and those that are recomputed.
_TP_COLLECTIVES = {"none": 8, "selective": 10, "full": 12}
_CP_COLLECTIVES = 3  # a block gathers keys and values in forward and backward, and reduces their gradients
_EP_COLLECTIVES = 5  # tokens go out and back in forward and in backward, and out again for backward
# GPUs hide the parameters' traffic behind compute, except for the first gather and the last reduction.
_HIDDEN_SHARE = 0.9


@dataclass(frozen=True)
class RoughEstimate:
    step_s: float
    peak_bytes: float


class Sketch:
    """Totals of one sequence's forward, from a step that was captured with micro-batches of one."""

    def __init__(self, step: StepGraph, moment_bytes: float, keeps_copy: bool, room: float) -> None:
        """`moment_bytes` are the optimizer's for each weight, and a choice by memory fills `room`."""
        self.moment_bytes, self.keeps_copy, self.room = moment_bytes, keeps_copy, room
        calls = [node for node in step.nodes() if node.op == "call_function"]
        calls = [node for node in calls if effect(node) is not Effect.VIEW]
        in_blocks = [node for node in calls if label(node).block]
        products = [node for node in in_blocks if is_compute_bound(node)]
        attentions = [node for node in products if is_attention(node)]
        self.num_calls = len(calls)
        self.num_blocks = max(len({label(node).unit for node in in_blocks}), 1)

        self.blocks_s = sum(compute_seconds(node, step.target) for node in in_blocks)
        self.outside_blocks_s = sum(compute_seconds(node, step.target) for node in calls) - self.blocks_s
        products_s = sum(arithmetic_seconds(node, step.target) for node in products)
        # This and `kept_bytes` have an entry for each `recompute.policy`.
        self.recomputed_s = {"none": 0.0, "selective": self.blocks_s - products_s, "full": self.blocks_s}

        operands = {base(x) for node in products for x in node.all_input_nodes}
        activations = {x for x in operands if x.op != "placeholder"}
        self.kept_bytes = {
            "none": _total_bytes({*activations, *products}),
            "selective": _total_bytes(products),
            "full": _total_bytes(node for node in in_blocks if leaves_its_unit(node)),
        }
        self.key_value_bytes = _total_bytes(x for node in attentions for x in node.all_input_nodes[1:3])

        sizes = {name: math.prod(spec.shape) for name, spec in step.state.items()}
        self.num_trainable = sum(size for name, size in sizes.items() if step.state[name].trainable)
        self.num_frozen = sum(sizes.values()) - self.num_trainable
        frozen = [spec.stored(Mesh()) for spec in step.state.values() if not spec.trainable]
        self.frozen_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in frozen)
        mixtures = [node for node in calls if node.target is ops.routed_experts]
        stacks = trace_back(tree_leaves([node.args[3:5] for node in mixtures]), lambda _: True)[0]
        of_experts = set(filter(None, map(state_name, stacks)))
        self.num_in_largest = max((size for name, size in sizes.items() if name not in of_experts), default=0)
        self.num_experts = math.gcd(*(step.state[name].shape[0] for name in of_experts))
        self.num_mixtures, self.num_of_experts = len(mixtures), sum(sizes[name] for name in of_experts)
        self.num_trainable_of_experts = sum(sizes[name] for name in of_experts if step.state[name].trainable)
        self.num_choices = max((value(node.args[1]).shape[1] for node in mixtures), default=0)
        self.routed_bytes = _total_bytes(mixtures)
        for node in mixtures:  # Each keeps its rows' gate and up features.
            features = (
                value(node.args[1]).numel() * value(node.all_input_nodes[3]).shape[1] * value(node).itemsize
            )
            self.kept_bytes |= {
                policy: self.kept_bytes[policy] + features for policy in ("none", "selective")
            }

    def estimate(self, target: CompileSpec) -> RoughEstimate:
        estimates = (RoughEstimate(self._step_seconds(x), self._peak_bytes(x)) for x in _choices(target))
        leaner = next(estimates)
        for faster in estimates if leaner.peak_bytes < self.room else ():
            if faster.peak_bytes > self.room:
                share = (self.room - leaner.peak_bytes) / (faster.peak_bytes - leaner.peak_bytes)
                return RoughEstimate(leaner.step_s + share * (faster.step_s - leaner.step_s), self.room)
            leaner = faster
        return leaner

    def _peak_bytes(self, target: CompileSpec) -> float:
        mesh, itemsize, num_shards = target.mesh, target.dtype.itemsize, _num_shards(target)
        trainable, held = self._whole_on_a_rank(target)
        offload, num_weights = target.config.offload, self.num_trainable + self.num_frozen
        state: float = 0 if offload.weights else _FP32 * self.num_trainable + self.frozen_bytes
        state += 0 if offload.optimizer else self.moment_bytes * self.num_trainable
        state *= 1 / (mesh.pp * mesh.tp * num_shards) if target.config.fsdp.enabled else held / num_weights
        if self.keeps_copy:
            state *= 2
        gradients = _FP32 * self.num_trainable / (mesh.pp * mesh.tp * num_shards)
        if _reduces_once(target) or not target.config.fsdp.enabled:
            gradients = _FP32 * trainable
        kept = self._activation_bytes(target)
        if not target.config.reshards:
            if num_shards > 1:
                kept += (
                    (itemsize * self.num_trainable + self.frozen_bytes) * held / num_weights
                )  # the gathered weights
            elif itemsize < _FP32:
                kept += itemsize * trainable  # the cast ones

        # One block's activations and their gradients, and the largest weight with its gradient.
        running_block = 2 * _sequences_on_a_rank(target) * self.kept_bytes["none"] / self.num_blocks
        if most := target.config.recompute.slice_tokens:  # The MLP holds about half.
            running_block *= (1 + min(most / (target.batch.seq_len * _sequences_on_a_rank(target)), 1)) / 2
        running_block += (
            (itemsize + _FP32 * (self.num_in_largest <= self.num_trainable)) * self.num_in_largest / mesh.tp
        )
        if self.num_mixtures:  # a layer's experts with their gradients, and the tokens of all ranks along ep
            tokens = 3 * mesh.ep * _sequences_on_a_rank(target) * self.routed_bytes
            running_block += (
                (3 * itemsize + _FP32) * self.num_of_experts / mesh.ep + tokens
            ) / self.num_mixtures
        if target.num_micro_batches == 1:  # gradients appear only as activations go
            return state + running_block + max(kept, gradients)
        return state + running_block + kept + gradients

    def _whole_on_a_rank(self, target: CompileSpec) -> tuple[float, float]:
        """The trainable weights and all weights that a rank computes with. tp does not split the experts."""
        mesh, num_weights = target.mesh, self.num_trainable + self.num_frozen
        trainable = (
            self.num_trainable - self.num_trainable_of_experts
        ) / mesh.tp + self.num_trainable_of_experts / mesh.ep
        held = (num_weights - self.num_of_experts) / mesh.tp + self.num_of_experts / mesh.ep
        return trainable / mesh.pp, held / mesh.pp

    def _activation_bytes(self, target: CompileSpec) -> float:
        pp, recompute = target.config.pp, target.config.recompute
        in_flight = _in_flight(pp.schedule, pp.stages, pp.chunks, target.num_micro_batches)
        # What the deferred gradients of the weights read is never recomputed.
        policy = "none" if pp.schedule == "zero_bubble" and pp.stages > 1 else recompute.policy
        kept = _sequences_on_a_rank(target) * self.kept_bytes[policy] * in_flight
        if target.config.offload.activations:  # One block's leave, and one's come back.
            kept = min(
                kept, 2 * _sequences_on_a_rank(target) * self.kept_bytes[recompute.policy] / self.num_blocks
            )
        return min(kept, 2**20 * (recompute.budget_mb or math.inf))

    def _step_seconds(self, target: CompileSpec) -> float:
        pp = target.config.pp
        idle_micro_batches = (pp.stages - 1) / pp.chunks
        if pp.schedule == "zero_bubble":
            idle_micro_batches /= 2
        compute_s = self._micro_batch_seconds(target) * (target.num_micro_batches + idle_micro_batches)
        exposed_s = self._parameter_traffic_seconds(target)
        if target.hardware.device == "cuda" and target.config.overlap.enabled:
            exposed_s -= min(_HIDDEN_SHARE * exposed_s, compute_s)
        return max(compute_s, self._offload_seconds(target)) + exposed_s + self._update_seconds(target)

    def _offload_seconds(self, target: CompileSpec) -> float:
        """The copies in forward and backward, which run beside the compute."""
        config, mesh = target.config, target.mesh
        weights = (_FP32 * self.num_trainable + self.frozen_bytes) / (mesh.tp * _num_shards(target))
        activations = _sequences_on_a_rank(target) * self.kept_bytes[config.recompute.policy]
        size = weights * config.offload.weights + activations * config.offload.activations
        return 2 * target.num_micro_batches * size / mesh.pp / (1e9 * target.hardware.host_gb_per_s)

    def _micro_batch_seconds(self, target: CompileSpec) -> float:
        """One micro-batch's forward and backward on the slowest stage."""
        pp, mesh = target.config.pp, target.mesh
        blocks_s = self._blocks_seconds(target) + self._activation_traffic_seconds(target)
        outside_s = _FORWARD_AND_BACKWARD * _sequences_on_a_rank(target) * self.outside_blocks_s
        model_s, block_s = blocks_s + outside_s, blocks_s / self.num_blocks

        # A virtual stage has whole blocks, and the last has at least one beside the output layer.
        num_blocks = math.ceil(model_s / pp.num_virtual_stages / block_s - 0.5)
        slowest_s = max(num_blocks * block_s, block_s + outside_s)
        other_s = (model_s - slowest_s) / max(pp.num_virtual_stages - 1, 1)
        stage_s = max(slowest_s + (pp.chunks - 1) * other_s, model_s / pp.stages)

        message_bytes = self._bytes_between_blocks(target) / (mesh.tp * mesh.cp)
        return stage_s + 2 * pp.chunks * _seconds(Permute(("pp",)), message_bytes, target)

    def _blocks_seconds(self, target: CompileSpec) -> float:
        """A rank's compute in all blocks, for one micro-batch."""
        mesh, hardware, sequences = target.mesh, target.hardware, _sequences_on_a_rank(target)
        recomputed_s = self.recomputed_s[target.config.recompute.policy]
        seconds = sequences * (_FORWARD_AND_BACKWARD * self.blocks_s + recomputed_s)

        # Whatever its size, a micro-batch reads the weights, and adds to the sum of the gradients.
        bytes_for_a_weight = _FORWARD_AND_BACKWARD * target.dtype.itemsize
        if target.num_micro_batches > 1:
            bytes_for_a_weight += 3 * _FP32
        seconds += (
            bytes_for_a_weight * mesh.pp * self._whole_on_a_rank(target)[0] / (1e9 * hardware.memory_gb_per_s)
        )

        if hardware.device == "cpu":
            seconds += _FORWARD_AND_BACKWARD * self.num_calls * 1e-6 * hardware.op_us
        return seconds

    def _activation_traffic_seconds(self, target: CompileSpec) -> float:
        """The collectives along tp, cp and ep in all blocks, for one micro-batch."""
        mesh = target.mesh
        hidden_bytes = self._bytes_between_blocks(target) / mesh.cp
        key_value_bytes = target.batch.micro_batch_size * self.key_value_bytes / (self.num_blocks * mesh.tp)
        num_along_tp = _TP_COLLECTIVES[target.config.recompute.policy]
        tp_s = num_along_tp * _seconds(AllGather(("tp",)), hidden_bytes, target)
        cp_s = _CP_COLLECTIVES * _seconds(AllGather(mesh.token_axes), key_value_bytes, target)
        routed_bytes = _sequences_on_a_rank(target) * self.routed_bytes / max(self.num_mixtures, 1)
        ep_s = _EP_COLLECTIVES * min(
            _seconds(AllGather(("ep",)), mesh.ep * routed_bytes, target),
            _seconds(AllToAll(("ep",)), self.num_choices * routed_bytes, target),
        )
        return self.num_blocks * (tp_s + cp_s) + self.num_mixtures * ep_s

    def _bytes_between_blocks(self, target: CompileSpec) -> float:
        return target.batch.micro_batch_size * self.kept_bytes["full"] / self.num_blocks

    def _parameter_traffic_seconds(self, target: CompileSpec) -> float:
        mesh = target.mesh
        trainable, of_experts = self.num_trainable - self.num_trainable_of_experts, self.num_of_experts
        others = self.num_trainable + self.num_frozen - of_experts
        return _traffic_seconds(
            trainable / mesh.tp, others / mesh.tp, mesh.shard_axes, target
        ) + _traffic_seconds(
            self.num_trainable_of_experts / mesh.ep, of_experts / mesh.ep, mesh.expert_shard_axes, target
        )

    def _update_seconds(self, target: CompileSpec) -> float:
        """It reads the gradient for the norm and again, and reads and writes the weight and each moment."""
        num_weights = self.num_trainable / (target.mesh.pp * target.mesh.tp * _num_shards(target))
        offload, hardware = target.config.offload, target.hardware
        copied_s = (self.moment_bytes * offload.optimizer + _FP32 * offload.weights) / hardware.host_gb_per_s
        return (
            max((4 * _FP32 + 2 * self.moment_bytes) / hardware.memory_gb_per_s, copied_s) * num_weights / 1e9
        )


@lru_cache(maxsize=256, typed=True)
def _changed(section: Any, **keys: Any) -> Any:
    """Thousands of layouts share a few sections, and each new one checks all its keys."""
    return replace(section, **keys)


def _choices(target: CompileSpec) -> Iterator[CompileSpec]:
    """What a choice by memory may come to, from the leanest to the fastest."""
    config = target.config
    if config.recompute.policy != "auto":
        yield target
    else:
        for policy in ("full", "selective", "none"):
            config = replace(config, recompute=_changed(config.recompute, policy=policy))
            yield replace(target, config=config)
    if config.reshards_by_memory and config.fsdp.enabled:
        gathered = _changed(config.fsdp, reshard_after_forward=False, reduce_once=config.fsdp.reduces_once)
        yield replace(target, config=replace(config, fsdp=gathered))


def _traffic_seconds(
    num_trainable: float, num_weights: float, axes: tuple[str, ...], target: CompileSpec
) -> float:
    """For weights that FSDP shards over `axes`."""
    mesh, fsdp = target.mesh, target.config.fsdp
    weights = target.dtype.itemsize * num_weights / mesh.pp
    gradients = (2 if fsdp.reduce_dtype == "bf16" else _FP32) * num_trainable / mesh.pp
    if not num_weights:
        return 0.0
    if not fsdp.enabled:
        return _seconds(AllReduce(("replica", *axes)), gradients, target)
    num_gathers = 2 * target.num_micro_batches if target.config.reshards else 1
    num_reductions = 1 if _reduces_once(target) else target.num_micro_batches
    return (
        num_gathers * _seconds(AllGather(axes), weights, target)
        + num_reductions * _seconds(ReduceScatter(axes), gradients, target)
        + _seconds(AllReduce(("replica",)), gradients / mesh.size(axes), target)
    )


@cache
def _in_flight(name: str, num_stages: int, num_chunks: int, num_micro_batches: int) -> float:
    """What the first stage keeps for backward, in micro-batches of the whole model.

    Only under gpipe does that grow past the warm-up.
    """
    name = name if num_stages > 1 else "1f1b"
    count = num_micro_batches if name == "gpipe" else min(num_micro_batches, 3 * num_stages)
    first, *_ = schedule(name, num_stages, num_chunks, count)
    return most_in_flight(first) / (num_stages * num_chunks)


def _sequences_on_a_rank(target: CompileSpec) -> float:
    """Its share of a micro-batch."""
    return target.batch.micro_batch_size / (target.mesh.tp * target.mesh.cp)


def _num_shards(target: CompileSpec) -> int:
    return target.mesh.size(target.mesh.shard_axes) if target.config.fsdp.enabled else 1


def _reduces_once(target: CompileSpec) -> bool:
    return target.config.fsdp.reduces_once and target.num_micro_batches > 1


def _seconds(collective: Collective, size: float, target: CompileSpec) -> float:
    return exchange_seconds(collective, size, target) if target.mesh.size(collective.axes) > 1 else 0.0


def _total_bytes(nodes: Iterable[Node]) -> int:
    return sum(map(num_bytes, nodes))
