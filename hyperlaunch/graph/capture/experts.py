"""Record each layer of routed experts as one op, with its load and its terms of the balancing loss.

The terms stand in the layer's own block, so a pipeline sends nothing more for them.
"""

from dataclasses import replace

from torch import Tensor, nn

from hyperlaunch.config.schema.pass_config import MoeConfig
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, op_name
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.source import running_line
from hyperlaunch.graph.ir.step import OBJECTIVE, CompileSpec, StepGraph, TermSpec, label, state_name
from hyperlaunch.nn.experts.routed import Experts, Routing
from hyperlaunch.objectives.balance import (
    ROUTER_LOSS,
    balance_terms,
    loads,
    weight_in_config,
    why_not_balanced,
    with_models_weight,
)
from hyperlaunch.objectives.terms import TEACHER, Objective


def record_experts(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    gate_up, down, bias, activation, lora_scale = experts
    form = [*map(float, activation), lora_scale]
    return ops.routed_experts(x.to(down[0].dtype), indices, weights.float(), gate_up, down, bias, form)


def record_balance(recorder: Recorder, routing: Routing) -> None:
    step, before = recorder.step, recorder.label
    config, count = step.target.config.moe, step.counts[0]
    bias = None if routing.bias is None else state_name(recorder.node(routing.bias))
    _check_router(recorder, routing, bias)
    recorder.label = replace(before, module=OBJECTIVE)
    batch = {name: recorder.feed(name) for name in step.inputs}
    load, name = loads(routing, batch), f"load of layer {len(step.loads)}"
    ops.add_loss(load.double().sum(0), name)
    step.terms[name], step.loads[name] = TermSpec(count, 0.0, (routing.num_experts,)), bias
    for name, term in balance_terms(config, routing, load, batch, count).items():
        ops.add_loss(term.values.sum(), name)
        step.terms[name] = TermSpec(count, term.weight, num_layers=len(step.loads))
    recorder.label = before


def _check_router(recorder: Recorder, routing: Routing, bias: str | None) -> None:
    target, spec = recorder.step.target, recorder.step.state[bias] if bias else None
    config, is_saved = target.config.moe, spec is not None and spec.persistent and not spec.is_parameter
    if reason := why_not_balanced(config, routing, is_saved, target.batch.micro_batch_size):
        raise InputError(f"{running_line()}: {reason}")
    if not config.has_terms or routing.logits is None:
        return
    source = recorder.node(routing.logits)
    while effect(source) is Effect.VIEW or op_name(source) in ("to", "_to_copy"):
        source = first_input(source)
    if op_name(source) in ("softmax", "_softmax", "sigmoid"):
        raise InputError(
            f"{running_line()}: the keys of moe need the router's logits, and got the result of its "
            f"{op_name(source)}. Pass what goes into that. For a model of transformers, upgrade that library."
        )


def with_router_loss(target: CompileSpec, model: nn.Module, objective: Objective) -> CompileSpec:
    """The router's loss of `transformers` mixes the rows of a batch, so ours stands in for it."""
    if weight_in_config(model) is not None and objective.reads.get(ROUTER_LOSS) is not None:
        raise InputError(
            f"objective.aux_losses.{ROUTER_LOSS} names the router's loss, which mixes the rows of a batch. "
            "Remove it, and give its weight as moe.aux_loss_weight."
        )
    moe = with_models_weight(target.config.moe, model, objective)
    return replace(target, config=replace(target.config, moe=moe))


def check_mixture(step: StepGraph, given: MoeConfig) -> list[str]:
    """Refuse `given` keys that need experts, in a model that has none. Returns what the user must hear."""
    mixtures = step.graph.find_nodes(op="call_function", target=ops.routed_experts)
    own = [node for node in mixtures if not label(node).module.startswith(TEACHER)]
    if not own:
        given.refuse_without_experts()
    notes, weight = [], step.target.config.moe.aux_loss_weight
    if own and weight and given.aux_loss_weight is None:
        notes.append(f"The model's config turns the router's loss on, so moe.aux_loss_weight is {weight:g}.")
    without = [node for node in own if len(node.args[3]) + len(node.args[4]) == 2]
    if not without or not any(name.endswith("lora_a") for name in step.state):
        return notes
    return [
        *notes,
        f"LoRA does not adapt the routed experts of {len(without)} layers, such as those in "
        f"{label(without[0]).module}. The default lora.targets adapts those of the built-in model and of "
        "transformers, and lora.also_train trains any module whole.",
    ]
