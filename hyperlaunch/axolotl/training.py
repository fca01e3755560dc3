"""Translate all but the data. Where a key is absent, axolotl's default is written in place of ours."""

import math
import os
import re
from dataclasses import replace
from typing import Any

from hyperlaunch.axolotl.draft import Draft
from hyperlaunch.axolotl.source import AxolotlSection
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.errors import InputError

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")
_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}


def translate_model(source: AxolotlSection, draft: Draft) -> None:
    for key in ("run.dir", "model.pretrained", "model.revision", "data.tokenizer"):
        draft.copy(key)
    draft.copy("run.seed", default=42)
    draft.copy("model.args")
    if os.path.isdir(draft.values.get("run.dir", "")):
        draft.remark("run.dir exists. If it holds what axolotl wrote, give this run a folder of its own.")
    special = source.section("special_tokens")
    special.skip("pad_token")  # Padding is left out of the loss by its place.
    tokens = source.get("tokens", tuple[str, ...], ())
    tokens += special.get("additional_special_tokens", tuple[str, ...], ())
    draft.set("data.add_tokens", tokens or None)


def translate_batch(source: AxolotlSection, draft: Draft, num_gpus: int | None) -> None:
    """axolotl's batch grows with the GPUs, and ours is global."""
    count = KEYS["train.global_batch_size"]  # Any whole number from 1.
    draft.copy("train.seq_len", default=512)
    micro_batch_size = draft.copy("train.micro_batch_size", default=1)
    if "batch_size" in source.values and "gradient_accumulation_steps" not in source.values:
        accumulation = max(source.get("batch_size", count) // micro_batch_size, 1)
    else:
        accumulation = source.get("gradient_accumulation_steps", count, 1)

    # Ranks that hold different experts also hold different samples.
    replicas = draft.copy("fsdp.replicas", default=1) * draft.copy("ep.size", default=1)
    sharing_a_batch = draft.copy("tp.size", default=1) * draft.copy("cp.size", default=1)
    num_data_ranks = replicas * source.get("dp_shard_size", count, 1)
    if num_gpus is not None:
        if num_gpus % (replicas * sharing_a_batch):
            raise InputError(
                f"--gpus {num_gpus}: this recipe needs a multiple of {replicas * sharing_a_batch}."
            )
        num_data_ranks = num_gpus // sharing_a_batch
    elif "dp_shard_size" not in source.values:
        gpus = "one GPU" if replicas * sharing_a_batch == 1 else f"{replicas * sharing_a_batch} GPUs"
        draft.remark(
            f"train.global_batch_size is axolotl's batch on {gpus}, and "
            "does not grow with more. For its batch on N GPUs, translate again with --gpus N."
        )
    draft.set("train.global_batch_size", micro_batch_size * accumulation * num_data_ranks)


def translate_optimizer(source: AxolotlSection, draft: Draft) -> None:
    draft.copy("optimizer.lr")
    name = source.get("optimizer", str, "adamw_torch_fused")
    if name == "sgd":
        draft.set("optimizer.kind", "sgd")
    else:
        if name == "muon":
            draft.set("optimizer.kind", "muon")
        elif "adamw" in name and name.endswith("8bit"):
            draft.set("optimizer.state_dtype", "int8")
        elif name not in _ADAMW:
            source.drop("optimizer", "The recipe uses AdamW. optimizer._target_ names another class.")
        betas = source.get("adam_beta1", float, 0.9), source.get("adam_beta2", float, 0.999)
        draft.set("optimizer.betas", betas)
        draft.copy("optimizer.eps")
    groups: list[Any] = _rate_groups(source, draft)
    if draft.copy("optimizer.weight_decay"):
        groups.append("no_decay")  # transformers exempts norms and biases.
    draft.set("optimizer.groups", groups or None)
    if source.get("max_grad_norm", float) == 0:
        draft.values["train.max_grad_norm"] = None
    else:
        draft.copy("train.max_grad_norm")


def _rate_groups(source: AxolotlSection, draft: Draft) -> list[dict[str, Any]]:
    """The parameters that have a rate of their own. In both tools, the first group that matches decides."""
    lr, groups = draft.values.get("optimizer.lr", KEYS["optimizer.lr"].default), []
    has_adapter = "lora.rank" in draft.values or "lora.init_from" in draft.values
    embeddings = draft.values.get("lora.also_train", ()) if has_adapter else ("*embed_tokens", "lm_head")
    scale, rate = source.get("embedding_lr_scale", float), source.get("embedding_lr", float)
    if embeddings and (scale or rate):
        groups.append({"match": list(embeddings), "lr": lr * scale if scale else rate, "weight_decay": 0})
    for group in source.entries("lr_groups"):
        group.skip("name")
        patterns = [f"*{name}*" for name in group.get("modules", tuple[str, ...], ())]
        groups.append({"match": patterns, "lr": group.get("lr", float)})
    if has_adapter and (ratio := source.get("loraplus_lr_ratio", float)):
        groups.append({"match": ["*lora_b"], "lr": lr * ratio})
    return groups


def translate_schedule(source: AxolotlSection, draft: Draft) -> None:
    if source.get("max_steps", int, -1) > 0:  # It then decides alone, where ours would be a second limit.
        draft.copy("train.steps")
        source.skip("num_epochs")
    else:
        draft.copy("train.epochs", default=1)

    name, options = source.get("lr_scheduler", str, "cosine"), source.section("lr_scheduler_kwargs")
    if name not in _SCHEDULES:
        source.drop("lr_scheduler", "The recipe uses cosine. lr_schedule.kind lists the others.")
    kind = draft.set("lr_schedule.kind", _SCHEDULES.get(name, "cosine"))
    if kind == "cosine":
        draft.copy("lr_schedule.min_ratio", default=options.get("min_lr_rate", float, 0.0))
    elif kind == "linear":
        draft.set("lr_schedule.min_ratio", 0.0)
    elif kind == "wsd":
        draft.set("lr_schedule.min_ratio", options.get("min_lr_ratio", float, 0.0))
        draft.set("lr_schedule.decay_steps", options.get("num_decay_steps", int))
        if options.get("decay_type", str) != "linear":
            draft.remark("wsd decays in a straight line here, and by default along a cosine in axolotl.")

    if name == "constant":  # It has no warm-up, whatever the recipe says.
        source.skip("warmup_steps", "warmup_ratio")
    elif 0 < (share := source.get("warmup_steps", float, 0.0)) < 1:
        draft.set("lr_schedule.warmup_ratio", share)
    elif draft.copy("lr_schedule.warmup_steps") is None and draft.copy("lr_schedule.warmup_ratio") is None:
        if steps := draft.values.get("train.steps"):
            draft.set("lr_schedule.warmup_steps", min(int(0.03 * steps), 100))
        else:
            draft.set("lr_schedule.warmup_ratio", 0.03)
            draft.remark("The warm-up is 3% of the steps. axolotl would also limit it to 100 steps.")


def translate_saving_and_evaluation(source: AxolotlSection, draft: Draft, has_eval: bool) -> None:
    _translate_interval(source, draft, "checkpoint", "save")
    draft.copy("checkpoint.keep", default=4)
    for key in ("log.every", "log.tensorboard", "log.wandb_project", "log.mlflow_experiment"):
        draft.copy(key)
    if has_eval:
        _translate_interval(source, draft, "eval", "eval")
        if draft.values["eval.every"] or draft.values.get("eval.per_epoch"):
            draft.copy("eval.patience")
        else:
            source.drop("early_stopping_patience", "It needs evaluations on the way. Set eval.every too.")
        if not draft.copy("checkpoint.keep_best") and draft.values.get("eval.patience"):
            draft.set("checkpoint.keep_best", True)  # axolotl turns it on too.
    else:
        source.skip("eval_steps", "evals_per_epoch", "eval_strategy")
        for name in ("early_stopping_patience", "load_best_model_at_end"):
            if source.get(name):
                source.drop(name, "It needs data to evaluate on.")


def _translate_interval(source: AxolotlSection, draft: Draft, section: str, word: str) -> None:
    """axolotl gives an interval in steps, as a share of the run, or as a count for each epoch."""
    max_steps, epochs = draft.values.get("train.steps"), source.get("num_epochs", float) or 1.0
    interval = source.get(f"{word}_steps", replace(KEYS[f"{section}.every"], kind=float), 0)
    per_epoch = source.get(f"{word}s_per_epoch", KEYS[f"{section}.per_epoch"], 0)
    share = 1 / (per_epoch * epochs) if per_epoch else interval  # Of the whole run.
    every = times = 0
    if source.get(f"{word}_strategy", str) in ("no", "false"):
        source.skip(f"{word}_steps", f"{word}s_per_epoch")
    elif interval >= 1:
        every = int(interval)
    elif max_steps and share:
        every = math.ceil(max_steps * share)
    elif max_steps:
        draft.remark(f"With max_steps, epochs are not counted. To {word} on the way, set {section}.every.")
    elif share:
        times = max(round(1 / (share * epochs)), 1)
        if not math.isclose(times * share * epochs, 1):
            draft.remark(f"{word}_steps is rounded to {section}.per_epoch={times}.")
    else:
        times = 1
    draft.set(f"{section}.every", every)
    if not max_steps:
        draft.set(f"{section}.per_epoch", times)


def translate_memory_and_speed(source: AxolotlSection, draft: Draft) -> None:
    bf16 = source.get("bf16", Any, "auto")
    if source.get("bfloat16", bool) or bf16 in (True, "full"):
        draft.set("precision", "bf16")
    elif bf16 is False and source.get("fp16", bool):
        draft.set("precision", "fp16")
    elif source.get("float32", bool) or bf16 is False:
        draft.set("precision", "fp32")
    if source.get("fp16", bool) and bf16 is not False:
        source.drop("fp16", "Training is in bf16 where the GPU has it, and else in fp16.")

    fsdp = source.section("fsdp_config")
    if fsdp.values:
        reshard = _fsdp_option(fsdp, "sharding_strategy") not in ("SHARD_GRAD_OP", "NO_SHARD")
        draft.set("fsdp.reshard_after_forward", _fsdp_option(fsdp, "reshard_after_forward", reshard))
    if "zero3" in str(source.values.get("deepspeed")):
        draft.set("fsdp.reshard_after_forward", True)

    switches = [source.get("gradient_checkpointing"), source.get("activation_checkpointing")]
    if any([*switches, _fsdp_option(fsdp, "activation_checkpointing")]):
        draft.set("recompute.policy", "full")
    if source.get("activation_offloading") or str(switches[0]).startswith("offload"):
        draft.set("offload.activations", True)
    if _fsdp_option(fsdp, "offload_params"):
        draft.set("offload.weights", True)
        draft.set("offload.optimizer", draft.values.get("optimizer.kind") != "sgd")
    if source.get("fp8", bool):
        draft.set("precision", "fp8")
    if all(
        re.search("liger|cut_cross_entropy|kernels|expert_parallel", name)
        for name in source.get("plugins", tuple[str, ...], ())
    ):
        source.skip("plugins")  # They bring faster kernels, as compiling does here.
    else:
        source.drop("plugins", "There are no plugins. A pass of your own can change the step.")
    if source.get("torch_compile") is False:
        draft.set("inductor.mode", "none")


def _fsdp_option(fsdp: AxolotlSection, name: str, default: Any = None) -> Any:
    """Older recipes put `fsdp_` before each name."""
    return fsdp.get(name, Any, fsdp.get(f"fsdp_{name}", Any, default))
