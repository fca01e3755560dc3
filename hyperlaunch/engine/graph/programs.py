"""The programs that a step may run on: one for its longest row, and others where they spare enough work."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.engine.trimming import Shape, Trimmer, TypicalSteps, rounded_length
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.cost import product_seconds
from hyperlaunch.graph.analysis.saved import saved_values
from hyperlaunch.graph.analysis.savings import activation_bytes
from hyperlaunch.graph.capture.forward import runs_users_code
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.step import CompileSpec, StepGraph, where
from hyperlaunch.objectives.pictures import BLOCKS
from hyperlaunch.objectives.terms import Objective

log = logging.getLogger(__name__)

Lower = Callable[[CompileSpec], StepGraph]

# What one program more is taken to cost, in seconds. No clock is read, so that ranks and resumes agree.
_LOWERING_S, _LOWERING_S_FOR_A_BLOCK, _COMPILING_S = 0.5, 0.1, 40
# What a micro-batch costs beside its tokens, in tokens: launching its kernels, and reading its weights.
_OVERHEAD = {"cpu": 32, "cuda": 512}


def shape_of(step: StepGraph) -> Shape:
    return Shape(step.target.batch.micro_batch_size, step.target.batch.seq_len)


def may_cut_rows(model: nn.Module, objective: Objective, config: PassConfig) -> bool:
    """A user's code may go by the length of its rows, or count their padding."""
    return not (objective.may_count_padding or config.passes.extra or runs_users_code(model, objective))


def refuse_to_cut_what_is_seen(step: StepGraph) -> None:
    """Of a captured step. Padding that is packed is a document of its own, which no other token sees."""
    batch = step.target.batch
    if batch.seq_len == batch.uncut.seq_len or batch.packed or BLOCKS in step.inputs:
        return
    for node in step.graph.find_nodes(op="call_function", target=ops.attend):
        if not Attention.of(node).causal:
            raise InputError(f"{where(node)}: this attention may see the padding.")


def lower_for_longest(lower: Lower, target: CompileSpec, longest: int | None) -> StepGraph:
    """The program for rows of up to `longest` tokens. If the model cannot run that, the whole one."""
    batch = target.batch
    if longest is not None and (length := rounded_length(longest, batch, target.mesh)) < batch.seq_len:
        try:
            return lower(replace(target, batch=replace(batch, seq_len=length, cut_from=batch)))
        except InputError as error:
            log.debug(f"No program for {length} tokens: {error}")
    return lower(target)


def trimmer_for(step: StepGraph, rank: int) -> Trimmer:
    """With `step` as its only program."""
    target, pp = step.target, step.target.config.pp
    least = 1 if pp.schedule == "gpipe" else pp.stages
    counts = range(least, 2**31, least if pp.schedule == "interleaved" else 1)
    # A CUDA graph replays all its launches. A user's pass may add a term that counts the padding too.
    if target.config.passes.extra or (target.config.inductor.cuda_graphs and target.training):
        counts = range(target.num_micro_batches, 2**31)
    overhead = _OVERHEAD[target.hardware.device]
    return Trimmer(target.batch.uncut, target.mesh, rank, shape_of(step), counts=counts, overhead=overhead)


def lower_others(
    lower: Lower,
    first: StepGraph,
    trimmer: Trimmer,
    steps: TypicalSteps,
    num_steps: int,
) -> tuple[Trimmer, list[StepGraph]]:
    """The further programs that pay within `num_steps` such `steps`, and the trimmer that uses them."""
    target = first.target
    if target.config.inductor.cuda_graphs and target.training:
        return trimmer, []
    trimmer = replace(trimmer, most_in_a_later_part=_room_beside_gradients(first))
    wanted = trimmer.worthwhile(steps, _price(first), num_steps, any_rows=first.objective.tower is None)
    others: dict[Shape, StepGraph] = {}
    for shape in wanted:
        batch = trimmer.batch_of(shape, target.training)
        share = batch.num_tokens_of_a_micro_batch / trimmer.batch.num_tokens_of_a_micro_batch
        budgets = tuple(max(x - _gradient_bytes(first), x * share) for x in target.budgets)
        try:
            step = lower(replace(target, batch=batch, cuts=first.cuts, budgets=budgets))
        except InputError as error:
            log.debug(f"No program for {shape.num_rows} x {shape.length} tokens: {error}")
            break
        if step.state == first.state and set(step.joined) <= set(first.joined):  # They share the shards.
            others[shape] = step
    return replace(trimmer, others={shape: wanted[shape] for shape in others}), list(others.values())


def _price(step: StepGraph) -> float:
    """That of a further program, as the tokens that a data rank runs in the same time."""
    target, batch = step.target, step.target.batch
    seconds = (
        _LOWERING_S + _LOWERING_S_FOR_A_BLOCK * len(step.blocks) + _COMPILING_S * target.config.has_regions
    )
    flops = max(step.flops, 1) / (batch.global_batch_size * batch.seq_len)
    num_peers = target.mesh.world_size // target.mesh.num_data_ranks
    return seconds / product_seconds(flops / num_peers, target.dtype, False, target)


def _room_beside_gradients(step: StepGraph) -> float:
    """The most tokens in a micro-batch that leave room for the gradients of a step's earlier programs.

    They take the place of the activations that `plan` has counted for the tokens that are left out.
    """
    target, config = step.target, step.target.config
    whole = target.batch.uncut.num_tokens_of_a_micro_batch
    if target.mesh.pp > 1:  # Each program would fill and drain the pipeline.
        return 0
    if not target.training:
        return whole
    if config.offload.activations or config.offload.weights or config.recompute.budget_mb is not None:
        return 0
    own = target.batch.num_tokens_of_a_micro_batch
    for_a_token = max(activation_bytes(saved_values(step.nodes())), 1) / own
    return (own if config.chosen_by_memory else whole) - _gradient_bytes(step) / for_a_token


def _gradient_bytes(step: StepGraph) -> int:
    trained = (spec for spec in step.state.values() if spec.trainable)
    return sum(4 * math.prod(spec.local_shape(step.target.mesh)) for spec in trained)
