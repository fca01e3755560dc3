"""Translate GRPO: its rewards, its loss and its sampler. axolotl hands the section `trl` to TRL."""

import math
import os

from hyperlaunch.axolotl.draft import Draft
from hyperlaunch.axolotl.objective import beta_of
from hyperlaunch.axolotl.source import AxolotlSection
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.config.values import shown

_NORMALIZATIONS = {"dapo": "step", "bnpo": "step", "grpo": "answer", "dr_grpo": "max_tokens"}
_SCALES = {"true": "group", "group": "group", "batch": "step", "false": "none", "none": "none"}
_COUNTS_OF_STEPS = (
    *("train.steps", "lr_schedule.warmup_steps", "lr_schedule.decay_steps"),
    *("checkpoint.every", "eval.every"),
)
# Keys that we lack, each with the value at which it changes nothing.
_NEUTRAL = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "importance_sampling_level": "token",
    "multi_objective_aggregation": "sum_then_normalize",
}


def translate_grpo(source: AxolotlSection, draft: Draft) -> None:
    """It comes last, since the batch, the length and the steps mean other things in GRPO."""
    trl = source.section("trl")
    for name, neutral in _NEUTRAL.items():
        if trl.get(name, type(neutral), neutral) != neutral:
            trl.drop(name, f"The recipe trains as with {neutral}.")
    _translate_rewards(trl, draft)
    _translate_loss(trl, draft)
    draft.set("objective.kl_weight", beta_of(source, trl))
    _translate_updates(trl, draft)
    _translate_sizes(trl, draft)
    _translate_sampler(trl, draft)
    if draft.values.pop("lora.dropout", None):
        source.drop("lora_dropout", "The model that trains must be the one that has sampled.")


def _translate_rewards(trl: AxolotlSection, draft: Draft) -> None:
    """axolotl lists reward models among the functions. Ours has its own key, and the last weight."""
    names = trl.get("reward_funcs", tuple[str, ...], ())
    weights = trl.get("reward_weights", tuple[float, ...], ())
    models = [name for name in names if "/" in name or os.path.isdir(name)]
    if not names or len(models) > 1:
        raise trl.origin("reward_funcs").error(
            "trl.reward_funcs must list the rewards. Name functions there, and at most one reward model."
        )
    if weights and len(weights) != len(names):
        raise trl.origin("reward_weights").error("trl.reward_weights needs one weight for each reward.")
    draft.set("objective.rewards", [name for name in names if name not in models])
    draft.set("objective.reward_model", models[0] if models else None)
    model_last = sorted(zip(names, weights, strict=False), key=lambda reward: reward[0] in models)
    draft.set("objective.reward_weights", [weight for _, weight in model_last])


def _translate_loss(trl: AxolotlSection, draft: Draft) -> None:
    draft.set("objective.normalize", _choice(trl, "loss_type", _NORMALIZATIONS, "dapo"))
    draft.set("objective.scale_rewards", _choice(trl, "scale_rewards", _SCALES, "group"))
    if trl.values.get("loss_type") == "bnpo":
        draft.remark("The loss is divided by the tokens of the whole step, and not by a micro-batch's.")
    if trl.get("mask_truncated_completions", bool):
        draft.set("objective.cut_off", "mask")


def _choice(trl: AxolotlSection, name: str, ours: dict[str, str], default: str) -> str:
    value = str(trl.get(name, default=default))
    if value.lower() not in ours:
        raise trl.origin(name).error(
            f"trl.{name}={shown(value)} cannot be translated. Use one of {', '.join(ours)}."
        )
    return ours[value.lower()]


def _translate_updates(trl: AxolotlSection, draft: Draft) -> None:
    num_updates = trl.get("num_iterations", KEYS["objective.updates_per_step"], 1)
    if num_updates == 1:  # Every ratio is then 1, and none is clipped.
        trl.skip("epsilon", "epsilon_high")
        return
    draft.set("objective.updates_per_step", num_updates)
    low = draft.set("objective.clip_low", trl.get("epsilon", KEYS["objective.clip_low"]))
    draft.set("objective.clip_high", trl.get("epsilon_high", KEYS["objective.clip_high"], low))
    for key in _COUNTS_OF_STEPS:
        if count := draft.values.get(key):
            draft.set(key, math.ceil(count / num_updates))
    draft.remark(f"A step makes {num_updates} of axolotl's updates, so its counts of steps are divided.")


def _translate_sizes(trl: AxolotlSection, draft: Draft) -> None:
    """axolotl's batch counts answers, and its sequence_len does not bound them."""
    group_size = trl.get("num_generations", KEYS["objective.group_size"], 8)
    num_answers = draft.values["train.global_batch_size"]
    num_prompts = draft.set("train.global_batch_size", math.ceil(num_answers / group_size))
    draft.set("objective.group_size", group_size)
    draft.remark(
        f"train.global_batch_size counts prompts. A step has {num_prompts * group_size} answers, and "
        f"axolotl's batch has {num_answers}."
    )
    if trl.get("generation_batch_size", int, num_answers) != num_answers:
        trl.drop("generation_batch_size", "Each step samples the answers that it trains on.")

    max_tokens = trl.get("max_completion_length", KEYS["generation.max_tokens"], 512)
    draft.set("generation.max_tokens", max_tokens)
    draft.set("train.seq_len", draft.values["train.seq_len"] + max_tokens)
    draft.remark("train.seq_len is sequence_len plus the longest answer. A longer prompt is dropped.")


def _translate_sampler(trl: AxolotlSection, draft: Draft) -> None:
    draft.set("generation.temperature", trl.get("temperature", KEYS["generation.temperature"]))
    if not trl.get("use_vllm", bool):
        trl.skip(*(name for name in trl.values if name.startswith("vllm_")))
    elif trl.get("vllm_mode", str) == "colocate":
        trl.drop("vllm_mode", "The run samples by itself. For vLLM, name a server in generation.server.")
    else:
        host, port = trl.get("vllm_server_host", str, "0.0.0.0"), trl.get("vllm_server_port", int, 8000)
        draft.set("generation.server", f"http://{'localhost' if host == '0.0.0.0' else host}:{port}")
        draft.set("generation.server_wait_s", trl.get("vllm_server_timeout", float))
        draft.set("generation.ahead", trl.get("async_prefetch", bool))
        draft.remark("Start generation.server with `vllm serve`, as docs/sampling.md shows.")
