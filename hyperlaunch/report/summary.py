"""The lines that open a run. They come before compiling, while a mistake has cost nothing yet."""

from pathlib import Path

from torch import nn

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.model import LoraConfig, ModelConfig
from hyperlaunch.config.schema.training import TrainConfig
from hyperlaunch.config.values import shown
from hyperlaunch.config.yaml_file import short_path
from hyperlaunch.data.custom_dataset import DatasetSamples
from hyperlaunch.data.load import Data
from hyperlaunch.data.prompts import PromptSamples
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.machine.urls import is_url
from hyperlaunch.models.build import BuiltModel


def summary(
    job: Job, objective: str | None, model: BuiltModel, data: Data, world_size: int, device_name: str
) -> list[str]:
    """`objective` is the task's description."""
    run = job.recipe
    mesh = Mesh.of(run.pass_config, world_size)
    facts = {
        "Model": _model(run.model, model),
        "Parameters": _parameters(run.lora, model.module),
        "Tokenizer": _tokenizer(data),
        "Data": _data(run.data, run.train.seq_len, data),
        "Epochs": _epochs(run.train, run.data, data),
        "Layout": f"{world_size} x {device_name}" + (f" ({mesh.describe()})" if world_size > 1 else ""),
    }
    if isinstance(data.train, DatasetSamples):
        held_out = "" if data.eval is None else f", and {len(data.eval):,} to evaluate on"
        facts["Data"] = f"{run.data.target or _paths(run.data)}: {len(data.train):,} samples{held_out}"
        del facts["Tokenizer"]
    if trees := data.describe_trees():
        facts["Trees"] = trees
    if model.tower and data.gallery is not None:
        kept = run.data.feature_cache_gib and not job.engine.is_eager
        tower = (
            "trains" if model.tower.trains else "is frozen" + (", and its features are kept" if kept else "")
        )
        facts["Pictures"] = f"{data.gallery.num_distinct():,}. The tower {tower}."
    if objective:
        facts["Objective"] = objective
    lines = [f"{name:<12}{text}" for name, text in facts.items()]
    return [*lines, *_why_eager(job), *_unused_vocabulary(model, data)]


def _why_eager(job: Job) -> list[str]:
    if not job.engine.is_eager:
        return []
    cost = (
        "Nothing is compiled or fused, whole logits are held, and the host waits in every step, so it is "
        "slower and takes more memory. Its memory is not checked ahead."
    )
    reason = [] if job.why_eager is None else [job.why_eager]
    return [*reason, f"Training with the eager engine. {cost}"]


def _model(config: ModelConfig, model: BuiltModel) -> str:
    shape = model.shape
    text = config.target or type(model.module).__name__
    if shape is not None:
        text = f"{shape.kind} of depth {shape.num_layers} and width {shape.dim:,}"
        text += f", with {shape.experts_per_token} of {shape.num_experts} experts" * bool(shape.num_experts)
    if config.pretrained is None:
        return text
    return config.pretrained + (f" at {config.revision}" if config.revision else "") + f" ({text})"


def _parameters(config: LoraConfig, module: nn.Module) -> str:
    total = sum(parameter.numel() for parameter in module.parameters())
    trainable = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    if trainable == total:
        return f"{total:,}, all trainable"
    lora = f", LoRA of rank {config.rank}" if config.rank else ""
    return f"{total:,}, of which {trainable:,} are trainable ({_rounded(100 * trainable / total)}%{lora})"


def _tokenizer(data: Data) -> str:
    if data.tokenizer_name is None:
        return "none: the files hold token ids"
    return f"{data.tokenizer_name} ({data.tokenizer_size:,} tokens)"


def _paths(config: DataConfig) -> str:
    paths = config.path
    if not paths:
        return "Python's standard library"
    names = shown(paths[0]) if is_url(paths[0]) else short_path(Path(paths[0]))
    return f"{names} and {len(paths) - 1} more" if len(paths) > 1 else names


def _data(config: DataConfig, seq_len: int, data: Data) -> str:
    sequences = f"{len(data.train):,} sequence{'s' * (len(data.train) != 1)} of {seq_len:,}"
    if isinstance(data.train, PromptSamples):
        sequences = f"{len(data.train):,} prompt{'s' * (len(data.train) != 1)}"
    held_out = "" if data.eval is None else f", and {len(data.eval):,} to evaluate on"
    return f"{_paths(config)}: {data.num_tokens:,} tokens, in {sequences}{held_out}"


def _epochs(train: TrainConfig, config: DataConfig, data: Data) -> str:
    length = RunLength(train, len(data.train))
    epochs, batch = _rounded(length.epoch_after(length.last_step)), train.global_batch_size
    if length.last_step != train.steps:
        return f"{epochs}, in {length.last_step:,} steps with train.global_batch_size={batch}"
    text = epochs + (" on average over the weighted sources" if config.weights else "")
    if length.by_epoch:
        text += f" of train.epochs={train.epochs:g}"
    return f"{text}, with train.steps={train.steps} and train.global_batch_size={batch}"


def _unused_vocabulary(model: BuiltModel, data: Data) -> list[str]:
    """Padding a vocabulary to a round size is usual. Doubling it is not."""
    rows, size = model.vocab_size, data.tokenizer_size
    if rows is None or size is None or rows < 2 * size:
        return []
    source = "text is read as bytes" if data.tokenizer_name == "bytes" else "the tokenizer is smaller"
    return [
        f"Warning: the model has a vocabulary of {rows:,}, but {source}, so only {size:,} of those tokens "
        "can occur. Name the model's tokenizer in data.tokenizer, or use a model with a smaller vocabulary."
    ]


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
