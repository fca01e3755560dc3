"""Refuse keys of several sections that cannot work together, from the config alone."""

from hyperlaunch.config.schema.layout import Mesh, check_batch, check_depth, check_experts, divisors
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError


def check_training(run: Run) -> None:
    """Refuse keys of the loop that would have no effect."""
    needs_eval_data = {
        "eval.every": run.eval.every,
        "eval.per_epoch": run.eval.per_epoch if run.eval.per_epoch > 1 else None,
        "eval.max_samples": run.eval.max_samples,
        "eval.patience": run.eval.patience,
        "checkpoint.keep_best": run.checkpoint.keep_best,
    }
    if run.eval.prompts:
        del needs_eval_data["eval.every"], needs_eval_data["eval.per_epoch"]
    for name, value in needs_eval_data.items():
        if value and not run.data.has_eval:
            raise InputError(
                f"{name}={shown(value)} needs data.eval_path or data.eval_fraction. Name held-out data "
                "there, or remove the key."
            )
    by_epoch = run.train.epochs is not None
    for section in (run.eval, run.checkpoint):
        if section.per_epoch > 1 and not by_epoch:
            raise InputError(
                f"{section.prefix}.per_epoch={section.per_epoch} needs train.epochs. Set that, or count "
                f"steps with {section.prefix}.every."
            )
    if run.eval.patience and not run.eval.every and not (by_epoch and run.eval.per_epoch):
        raise InputError(
            f"eval.patience={run.eval.patience} has no effect: the run evaluates only at its last step. "
            "Set eval.every, or eval.per_epoch with train.epochs."
        )
    if by_epoch and run.data.weights:
        raise InputError(
            "train.epochs takes each sample once in an epoch, and data.weights takes some more often than "
            "others. Remove data.weights, or use train.steps with train.epochs=null."
        )
    if run.train.steps is not None:
        run.profile.check_within(run.train.steps)


def check_layout(run: Run, world_size: int) -> Mesh:
    """The mesh of `world_size` ranks, if they can share the model and the batch."""
    if run.model.is_builtin and not run.objective.teacher:
        check_experts(run.pass_config, run.model.num_experts, world_size)
    check_shape(run)
    mesh = Mesh.of(run.pass_config, world_size)
    check_batch(run.batch_shape(packed=False).fitted_to(mesh), run.pass_config, mesh)
    return mesh


def usable_node_counts(run: Run, num_local_ranks: int) -> list[int]:
    """The counts within `launch.nnodes` that the layout and the batch allow."""
    counts, refusals = [], []
    for count in run.launch.node_counts:
        try:
            check_layout(run, count * num_local_ranks)
            counts.append(count)
        except InputError as error:
            refusals.append(error)
    if not counts:
        raise refusals[-1]
    return counts


def check_shape(run: Run) -> None:
    """What holds for any number of ranks. Other models are checked once they are built."""
    model, size = run.model, run.pass_config.tp.size
    _check_savings(run)
    _check_sampling(run)
    if not model.is_builtin:
        return
    check_depth(run.pass_config, model.num_layers)
    if not run.objective.teacher:
        check_experts(run.pass_config, model.num_experts, None)
    if not model.num_experts:
        run.pass_config.moe.refuse_without_experts()
    elif model.router != "sigmoid":
        fix = "Use model.router=sigmoid, which has a bias, or balance with moe.aux_loss_weight"
        run.pass_config.moe.refuse_unused(["bias_rate"], f"model.router={model.router}", fix)
    # A plan of the user's own may leave attention whole.
    if not model.has_attention or run.pass_config.tp.plan:
        return
    if model.num_heads % size:
        raise InputError(
            f"model.num_heads={model.num_heads} does not divide by tp.size={size}: each rank needs whole "
            f"heads. Use a tp.size among {divisors(model.num_heads)}."
        )


def _check_sampling(run: Run) -> None:
    objective, generation, seq_len = run.objective, run.generation, run.train.seq_len
    if not objective.is_online:
        generation.refuse_unused(("ahead", "max_gap"), "an objective that does not train on its own answers")
        if objective.has_head:
            run.eval.refuse_unused(["prompts"], f"objective={objective.kind}, whose model writes no text")
        if not run.eval.prompts:
            unused = ("max_tokens", "temperature", "server", "cache_gib")
            fix = "Remove it, or set eval.prompts or objective=grpo"
            generation.refuse_unused(unused, "a run that samples nothing", fix)
        return
    given = "objective.on_policy=true" if objective.on_policy else "objective=grpo"
    if generation.max_tokens >= seq_len:
        raise InputError(
            f"generation.max_tokens={generation.max_tokens} leaves a prompt no room in train.seq_len="
            f"{seq_len}, which must hold a prompt and its answer. Raise that, or allow shorter answers."
        )
    if not generation.temperature:
        raise InputError(f"generation.temperature=0 gives {given} the same answer each time. Use more.")
    if objective.overlong_tokens > generation.max_tokens:
        raise InputError(
            f"objective.overlong_tokens={objective.overlong_tokens} is more than generation.max_tokens="
            f"{generation.max_tokens}. Use a part of that, such as a fifth."
        )
    if objective.on_policy:
        generation.refuse_unused(["max_correction"], f"{given}, whose loss has no ratio")
    if run.lora.dropout and run.lora.init_from is None:
        raise InputError(
            f"lora.dropout has no effect with {given}, which trains the very model that has sampled, without "
            "dropout. Remove it."
        )
    if run.pass_config.inductor.cuda_graphs:
        raise InputError(
            f"inductor.cuda_graphs=true replays a fixed number of micro-batches, and with {given} each step "
            "has as many as its answers fill. Use false."
        )


def _check_savings(run: Run) -> None:
    model, offload = run.model, run.pass_config.offload
    if model.quantize and model.target is None and not (run.lora.rank or run.lora.init_from or model.freeze):
        raise InputError(
            f"model.quantize={model.quantize} is for frozen weights, and all of these train. Add "
            "lora.rank=16, or use model.quantize=null."
        )
    if run.optimizer.target is not None:
        fix = "Remove it: only the built-in optimizers can work on what lies on the host"
        offload.refuse_unused(("optimizer", "weights"), "optimizer._target_", fix)
    elif not run.optimizer.num_moments:
        offload.refuse_unused(["optimizer"], "SGD without momentum, which has no state")
