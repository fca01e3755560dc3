"""What axolotl, TRL and torchtitan call our keys.

This one table gives the suggestion for an unknown key, the keys that `init --from` copies, and the table
of docs/migrating.md.
"""

from typing import NamedTuple


class Names(NamedTuple):
    """Each tool's names for a key, separated by spaces. `trl` includes those of transformers and PEFT."""

    axolotl: str = ""
    trl: str = ""
    torchtitan: str = ""


NAMES = {
    "run.dir": Names("output_dir", "output_dir", "dump_folder job.dump_folder"),
    "run.seed": Names("seed", "seed", "debug.seed"),
    "model.pretrained": Names("base_model", "model_name_or_path"),
    "model.revision": Names("revision_of_model model_revision", "model_revision"),
    "model.args": Names("overrides_of_model_config model_config"),
    "model.quantize": Names("load_in_4bit load_in_8bit", "load_in_4bit load_in_8bit"),
    "lora.rank": Names("lora_r", "lora_r r"),
    "lora.alpha": Names("lora_alpha", "lora_alpha"),
    "lora.dropout": Names("lora_dropout", "lora_dropout"),
    "lora.rank_stabilized": Names("peft_use_rslora", "use_rslora"),
    "lora.targets": Names(
        "lora_target_modules lora_target_linear lora_target_parameters", "lora_target_modules target_modules"
    ),
    "lora.also_train": Names("lora_modules_to_save", "lora_modules_to_save modules_to_save"),
    "lora.init_from": Names("lora_model_dir"),
    "objective.kind": Names("rl"),
    "objective.loss": Names("dpo_loss_type", "loss_type"),
    "objective.beta": Names("rl_beta dpo_beta orpo_alpha"),
    "objective.margin": Names("simpo_gamma", "simpo_gamma"),
    "objective.cross_entropy_weight": Names("rpo_alpha cpo_alpha", "cpo_alpha"),
    "objective.center_weight": Names("center_rewards_coefficient", "center_rewards_coefficient"),
    "objective.rewards": Names("trl.reward_funcs", "reward_funcs"),
    "objective.reward_weights": Names("trl.reward_weights", "reward_weights"),
    "objective.group_size": Names("trl.num_generations", "num_generations"),
    "objective.kl_weight": Names("trl.beta"),
    "objective.normalize": Names("trl.loss_type"),
    "objective.scale_rewards": Names("trl.scale_rewards", "scale_rewards"),
    "objective.updates_per_step": Names("trl.num_iterations", "num_iterations"),
    "objective.clip_low": Names("trl.epsilon"),
    "objective.clip_high": Names("trl.epsilon_high", "epsilon_high"),
    "objective.cut_off": Names("trl.mask_truncated_completions", "mask_truncated_completions"),
    "generation.max_tokens": Names("trl.max_completion_length", "max_completion_length"),
    "generation.server": Names("trl.use_vllm", "use_vllm vllm_server_base_url"),
    "data.path": Names("datasets pretraining_dataset", "dataset_name", "dataloader.dataset_path"),
    "data.subset": Names("datasets.name", "dataset_config"),
    "data.split": Names("datasets.split", "dataset_train_split"),
    "data.eval_split": Names("test_datasets.split", "dataset_test_split"),
    "data.eval_path": Names("test_datasets", "", "validator.dataloader.dataset_path"),
    "data.eval_fraction": Names("val_set_size", "test_split_size"),
    "data.fields.text": Names("datasets.field", "dataset_text_field"),
    "data.fields.messages": Names("datasets.field_messages"),
    "data.fields.chosen": Names("datasets.field_chosen"),
    "data.fields.rejected": Names("datasets.field_rejected"),
    "data.tokenizer": Names("tokenizer_config", "", "hf_assets_path"),
    "data.chat_template": Names("chat_template_jinja", "chat_template_path"),
    "data.add_tokens": Names("tokens"),
    "data.pack": Names("sample_packing", "packing"),
    "train.steps": Names("max_steps", "max_steps", "training.steps"),
    "train.epochs": Names("num_epochs", "num_train_epochs"),
    "train.seq_len": Names("sequence_len", "max_length", "training.seq_len"),
    "train.micro_batch_size": Names(
        "micro_batch_size", "per_device_train_batch_size", "training.local_batch_size"
    ),
    "train.global_batch_size": Names(
        "gradient_accumulation_steps batch_size", "gradient_accumulation_steps", "training.global_batch_size"
    ),
    "train.max_grad_norm": Names("max_grad_norm", "max_grad_norm", "training.max_norm"),
    "optimizer.kind": Names("optimizer", "optim"),
    "optimizer.lr": Names("learning_rate", "learning_rate"),
    "optimizer.weight_decay": Names("weight_decay", "weight_decay"),
    "optimizer.betas": Names("adam_beta1 adam_beta2", "adam_beta1 adam_beta2"),
    "optimizer.eps": Names("adam_epsilon", "adam_epsilon"),
    "optimizer.groups": Names(
        "lr_groups embedding_lr embedding_lr_scale loraplus_lr_ratio", "", "optimizer.param_groups"
    ),
    "lr_schedule.kind": Names("lr_scheduler", "lr_scheduler_type", "lr_scheduler.decay_type"),
    "lr_schedule.warmup_steps": Names("warmup_steps", "warmup_steps", "lr_scheduler.warmup_steps"),
    "lr_schedule.warmup_ratio": Names("warmup_ratio"),
    "lr_schedule.min_ratio": Names("cosine_min_lr_ratio", "", "lr_scheduler.min_lr_factor"),
    "checkpoint.every": Names("save_steps", "save_steps", "checkpoint.interval"),
    "checkpoint.per_epoch": Names("saves_per_epoch"),
    "checkpoint.keep": Names("save_total_limit", "save_total_limit", "checkpoint.keep_latest_k"),
    "checkpoint.keep_best": Names("load_best_model_at_end", "load_best_model_at_end"),
    "checkpoint.resume_from": Names(
        "resume_from_checkpoint", "resume_from_checkpoint", "checkpoint.load_step"
    ),
    "checkpoint.init_from": Names("", "", "checkpoint.initial_load_path"),
    "eval.every": Names("eval_steps", "eval_steps", "validator.freq"),
    "eval.per_epoch": Names("evals_per_epoch"),
    "eval.patience": Names("early_stopping_patience", "early_stopping_patience"),
    "log.every": Names("logging_steps", "logging_steps", "metrics.log_freq"),
    "log.tensorboard": Names("use_tensorboard", "", "metrics.enable_tensorboard"),
    "log.wandb_project": Names("wandb_project", "", "metrics.enable_wandb"),
    "log.mlflow_experiment": Names("mlflow_experiment_name", ""),
    "precision": Names("bf16", "bf16", "training.mixed_precision_param"),
    "recompute.policy": Names("gradient_checkpointing", "gradient_checkpointing", "activation_checkpoint"),
    "offload.activations": Names("activation_offloading", "activation_offloading"),
    "offload.weights": Names("fsdp_config.offload_params"),
    "inductor.mode": Names("torch_compile", "torch_compile", "compile.enable"),
    "fsdp.replicas": Names("dp_replicate_size", "", "parallelism.data_parallel_replicate_degree"),
    "fsdp.reshard_after_forward": Names(
        "fsdp_config.reshard_after_forward", "", "parallelism.fsdp_reshard_after_forward"
    ),
    "tp.size": Names("tensor_parallel_size", "", "parallelism.tensor_parallel_degree"),
    "cp.size": Names(
        "context_parallel_size sequence_parallel_degree", "", "parallelism.context_parallel_degree"
    ),
    "ep.size": Names("expert_parallel_size", "", "parallelism.expert_parallel_degree"),
    "pp.stages": Names("", "", "parallelism.pipeline_parallel_degree"),
    "pp.schedule": Names("", "", "parallelism.pipeline_parallel_schedule"),
}

# What must be said with a suggestion, where the value cannot be copied or there is a better way.
_REMARKS = {
    "gradient_accumulation_steps": " It is the micro-batch size x the accumulation steps x the data ranks.",
    "base_model": " `hyperlaunch init --from FILE` translates a whole axolotl recipe.",
}


def suggestion(name: str) -> str:
    """A sentence with our key for another tool's name, or nothing. The name may be in the wrong section."""
    ours = {theirs: key for key, names in NAMES.items() for theirs in " ".join(names).split()}
    last = name.rpartition(".")[2]
    # Only a long name still says what it is without its section: `interval` and `name` do not.
    without_section = {theirs.rpartition(".")[2]: key for theirs, key in ours.items()}
    key = ours.get(name) or ours.get(last) or (without_section.get(last) if "_" in last else None)
    return f" Did you mean {key}?{_REMARKS.get(last, '')}" if key else ""
