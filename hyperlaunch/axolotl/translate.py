"""Turn an axolotl recipe into one of ours, with an account of every key that is not in it."""

import os
import re
import textwrap
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hyperlaunch.axolotl import training
from hyperlaunch.axolotl.adapter import translate_adapter
from hyperlaunch.axolotl.datasets import translate_data
from hyperlaunch.axolotl.draft import Draft, is_local
from hyperlaunch.axolotl.grpo import translate_grpo
from hyperlaunch.axolotl.objective import translate_objective
from hyperlaunch.axolotl.source import AxolotlSection
from hyperlaunch.config.other_tools import NAMES
from hyperlaunch.config.schema.checks import check_training
from hyperlaunch.config.schema.keys import Key, plain
from hyperlaunch.config.schema.table import KEYS, run_from_tree
from hyperlaunch.config.settings import escaped, nested
from hyperlaunch.config.values import SWITCHES, shown
from hyperlaunch.config.yaml_file import dump_yaml, read_yaml, short_path
from hyperlaunch.errors import InputError

# Keys that choose a kernel, a class or a cache, which hyperlaunch does by itself.
_NOT_NEEDED = """
    strict model_type type_of_model tokenizer_type tokenizer_use_fast is_*_derived_model save_safetensors
    flash_attention sdp_attention xformers_attention flex_attention eager_attention attn_implementation
    flash_attn_* liger_* cut_cross_entropy chunked_cross_entropy* lora_*_kernel tf32 torch_compile_*
    gradient_checkpointing_kwargs dataset_prepared_path dataset_processes dataset_num_proc
    dataloader_num_workers dataloader_prefetch_factor dataloader_pin_memory pad_to_sequence_len
    eval_sample_packing eval_batch_size auto_resume_from_checkpoints local_rank ddp ddp_* use_wandb use_mlflow
    fsdp fsdp_version fsdp_config.*state_dict_type fsdp_config.*wrap* fsdp_config.*cpu_ram_efficient_loading
    fsdp_config.*sync_module_states fsdp_config.*use_orig_params fsdp_config.*limit_all_gathers
    fsdp_config.*prefetch fsdp_config.fsdp_version
    use_kernels use_*moe use_*_kernels use_liger* experts_implementation fused_attn_kernel flex_attn_*
    *_hybrid_attn_impl llama4_linearized_experts experimental_skip_move_to_device low_cpu_mem_usage device_map
    processor_type skip_prepare_dataset remove_unused_columns freeze_mm_modules lora_fan_in_fan_out
    hf_use_auth_token tokenizer_legacy fp8_enable_* dpo_use_liger_kernel dpo_padding_free
    precompute_ref_log_probs expert_parallel_backend expert_parallel_num_*
    trl.log_completions trl.num_completions_to_print trl.use_liger_loss trl.vllm_lora_sync
    trl.use_data_producer trl.skip_zero_advantage_batches trl.reward_num_workers
"""
# What to say of keys that no rule reads.
_REASONS = {
    "load_in_?bit": "Only frozen weights are quantized, and without an adapter all of them train.",
    "train_on_inputs": "The loss counts only the answers.",
    "deepspeed": "FSDP shards the model in its place. The DeepSpeed file is not read.",
    "special_tokens.*": "The tokenizer's own is used. data.add_tokens adds new tokens.",
    "*.roles": "The usual names of roles are understood, and any other is refused.",
    "*.weight": "data.weights gives each data set's share of the sequences.",
    "unfrozen_parameters": "Everything trains. model.freeze lists what should not.",
    "trust_remote_code": "Code that comes with a model is never run. model._target_ names your own class.",
    "eot_tokens": "The token that ends a turn is found in the chat template, and is counted.",
    "quantize_moe_experts": "model.quantize covers the experts too.",
    "tokenizer_use_mistral_common": "Only a tokenizer.json is read. Name one in data.tokenizer if need be.",
    "tiled_mlp*": "recompute.slice_tokens works on a few tokens at a time.",
    "profiler_steps*": "profile.steps lists the steps to trace.",
    "peft_layers_*": "All layers are adapted. lora.targets takes globs, such as layers.3.*_proj.",
    "lora_exclude_modules": "lora.targets lists what to adapt.",
    "rope_scaling": "model.args sets fields of the model's config.",
    "*.shards*": "All of it is read. data.split takes a slice of a hub data set, such as train[:10%].",
    "*.field_*": "data.fields names the fields that can have another name.",
    "*.drop_system_message": "It is kept. data.allow_dropped=[system] accepts a template that leaves it out.",
    "*chat_template_kwargs": "Give each record the field chat_template_kwargs.",
    "resume_from_checkpoint": "axolotl's checkpoints do not load. A run here resumes from its run.dir.",
    "hub_model_id": "The run uploads nothing. `hyperlaunch export --push` does.",
    "vllm": "generation.server_args lists further arguments of `vllm serve`.",
    "trl.rollout_func": "objective.environment names a class that answers between the model's turns.",
    "*mlflow_*": "Only the experiment is a key. MLflow reads MLFLOW_TRACKING_URI from the environment.",
    "wandb_*": "Only the project is a key. W&B reads WANDB_ENTITY and WANDB_MODE from the environment.",
}


@dataclass(frozen=True)
class Translation:
    recipe: str
    account: list[str]


def translate(file: Path, folder: Path, num_gpus: int | None = None) -> Translation:
    """`folder` is where the recipe will lie. `num_gpus` is how many axolotl trained on."""
    source = AxolotlSection(file, read_yaml(file))
    if "model_name_or_path" in source.values and "base_model" not in source.values:
        raise InputError(
            f"{short_path(file)} is a config of TRL, and --from translates only axolotl's. Start from "
            "`hyperlaunch init NAME`. docs/migrating.md has our key for each of TRL's."
        )
    if "base_model" not in source.values:
        raise InputError(f"{short_path(file)} has no base_model. Name a recipe of axolotl after --from.")
    draft = Draft(source)
    training.translate_model(source, draft)
    translate_adapter(source, draft)
    objective = translate_objective(source, draft)
    has_eval = translate_data(source, draft, objective)
    training.translate_batch(source, draft, num_gpus)
    training.translate_optimizer(source, draft)
    training.translate_schedule(source, draft)
    training.translate_saving_and_evaluation(source, draft, has_eval)
    training.translate_memory_and_speed(source, draft)
    if objective == "grpo":
        translate_grpo(source, draft)

    values = {key.name: plain(draft.values[key.name]) for key in KEYS.values() if key.name in draft.values}
    try:
        check_training(run_from_tree(_tree(values)))
    except InputError as error:
        raise InputError(f"{short_path(file)} translates to a recipe that is refused: {error}") from None
    # The keys that a user looks for first are written even at our default.
    changed = {
        name: _as_written(KEYS[name], value, folder)
        for name, value in values.items()
        if value != plain(KEYS[name].default) or name.startswith(("train.", "optimizer.lr"))
    }
    account = _account(source, draft)
    comments = [f"Translated from the axolotl recipe {shown(file.name)}.", *account]
    header = "".join(f"# {line}".rstrip() + "\n" for line in comments)
    return Translation(f"{header}\n{dump_yaml(escaped(_tree(changed)))}", account)


def _tree(values: dict[str, Any]) -> dict[str, Any]:
    return nested((tuple(name.split(".")), value) for name, value in values.items())


def _as_written(key: Key, value: Any, folder: Path) -> Any:
    """axolotl's paths are relative to the working folder, and ours to the recipe's."""
    if not key.path or value is None:
        return value
    if isinstance(value, list):
        return [_as_written(key, item, folder) for item in value]
    may_be_name = key.or_name(value) if callable(key.or_name) else key.or_name
    is_name = (may_be_name and not is_local(value)) or "://" in value
    if is_name or value.startswith(("/", "~")) or folder == Path.cwd():
        return value
    return os.path.join(os.path.relpath(Path.cwd(), folder.resolve()), value.removeprefix("./"))


def _account(source: AxolotlSection, draft: Draft) -> list[str]:
    """The lines that tell the user what was left out, and what to check."""
    dropped: list[tuple[int, str]] = []
    not_needed: list[str] = []
    for part in source.with_inner():
        _settle_unread_keys(part)
        for name in part.values:
            line, full_name = part.lines[name], shown(part.prefix + name)
            if name in part.dropped:
                dropped.append((line, f"  line {line}, {full_name}: {shown(part.dropped[name])}"))
            elif name in part.skipped:
                not_needed.append(full_name)

    lines = ["", "Not carried over:", *(text for _, text in sorted(dropped))] if dropped else []
    if not_needed:
        wrapped = textwrap.wrap(", ".join(not_needed), 100)
        lines += ["", "Not needed here:", *(f"  {line}" for line in wrapped)]
    if draft.remarks:
        lines += ["", "To check:", *(f"  {remark}" for remark in draft.remarks)]
    return lines


def _settle_unread_keys(part: AxolotlSection) -> None:
    """A key that no rule has looked at is dropped, unless it is known to be needless or is switched off."""
    for name in part.values.keys() - part.read - part.skipped - part.dropped.keys():
        full_name = part.prefix + name
        is_off = SWITCHES.get(str(part.values[name]).lower()) is False
        if is_off or any(fnmatchcase(full_name, pattern) for pattern in _NOT_NEEDED.split()):
            part.skip(name)
        else:
            part.drop(name, _reason(full_name))


def _reason(name: str) -> str:
    for pattern, reason in _REASONS.items():
        if fnmatchcase(name, pattern):
            return reason
    for key, names in NAMES.items():
        if re.sub(r"\[\d+\]", "", name) in names.axolotl.split():
            return f"It is not used beside this recipe's other keys. Its counterpart is {key}."
    return "It is not translated, and the recipe trains without it."
