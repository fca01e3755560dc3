"""A run that `verify` can hold on this machine: the recipe's own, or a smaller one of the same structure."""

import math
from dataclasses import replace
from typing import Any

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.config.schema.training import TrainConfig
from hyperlaunch.distributed.device import available_memory_bytes
from hyperlaunch.errors import InputError
from hyperlaunch.launch.machine import choose_ranks
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.tasks.build import build_task, model_of

_MOST_FLOPS = 2e13  # of a step that is meant for GPUs: the plain process takes several such steps on the CPU


def on_one_node(job: Job) -> Job:
    """The layout's own axes, with as few data ranks as this machine's devices leave."""
    launch, config = replace(job.recipe.launch, nnodes="1"), job.engine.passes
    count = max(choose_ranks(launch, config)[1] // config.min_world_size, 1) * config.min_world_size
    return job.with_sections(launch=replace(launch, nproc_per_node=count))


def scaled_down(job: Job) -> Job | None:
    """None where the run fits as it is. A scaled-down one keeps the layers, the heads and the layout."""
    run = job.recipe
    model, (kind, num_ranks) = model_of(job, weights=False), choose_ranks(run.launch, run.pass_config)
    can_shrink = model.shape is not None and build_task(job.task).is_standard
    for device, needed in _needs(run.train, model, kind, num_ranks).items():
        if needed >= (available := available_memory_bytes(device, 1)):
            break
    else:
        if kind == "cpu" or not can_shrink or _step_flops(run.train, model) < _MOST_FLOPS:
            return None
    if model.shape is None or not can_shrink:
        name = run.model.target or run.model.pretrained or "this run"
        raise InputError(
            f"Verifying {name} takes about {needed / 2**30:.0f} GiB of "
            f"{'CPU' if device.type == 'cpu' else 'GPU'} memory, and there are {available / 2**30:.0f}. "
            "Make it narrower with model.args, or lower train.seq_len."
        )
    config = run.pass_config
    unit = Mesh.of(config, num_ranks * run.launch.node_counts[0]).num_data_ranks * run.train.micro_batch_size
    train = replace(
        run.train,
        seq_len=min(run.train.seq_len, math.lcm(64, 2 * config.cp.size * config.tp.size)),
        global_batch_size=min(run.train.global_batch_size, 2 * unit * config.pp.stages),
    )
    generation = replace(run.generation, max_tokens=min(run.generation.max_tokens, train.seq_len // 2))
    if run.objective.is_online:  # Its rows are made up too, so the sizes of its steps only have to be small.
        objective = replace(run.objective, prompts_per_step=None, overlong_tokens=0)
        job = job.with_sections(objective=objective, generation=generation)
    small_model = replace(
        _small_model(model.shape, config.tp.size * (2 if config.precision == "fp8" else 1)),
        freeze=run.model.freeze,
        quantize=run.model.quantize,
    )
    # Added tokens would grow the small vocabulary to the tokenizer's.
    return job.with_sections(model=small_model, train=train, data=replace(run.data, add_tokens=()))


def _needs(train: TrainConfig, model: BuiltModel, kind: str, num_ranks: int) -> dict[torch.device, int]:
    """Bytes. Each rank has whole weights and gradients at some time, and so has the plain process."""
    parameters = list(model.objective.beside(model.module).parameters())
    weights = 4 * sum(parameter.numel() for parameter in parameters)
    sequence = 4 * 3 * train.seq_len * sum(len(parameter) for parameter in parameters if parameter.dim() == 2)
    host = weights * (5 + 3 * num_ranks) + sequence  # the plain process runs on the CPU, a sequence at a time
    if kind == "cpu":
        return {torch.device("cpu"): host + sequence * train.micro_batch_size * num_ranks}
    return {torch.device("cpu"): host, torch.device(kind, 0): 4 * weights + sequence * train.micro_batch_size}


def _step_flops(train: TrainConfig, model: BuiltModel) -> int:
    num_parameters = sum(parameter.numel() for parameter in model.module.parameters())
    return 6 * num_parameters * train.global_batch_size * train.seq_len


def _small_model(shape: ModelConfig, tp: int) -> ModelConfig:
    """Its widths are multiples of `tp`."""
    widths = {"expert_dim": 16 * tp, "kv_rank": 16, "query_rank": 16}
    narrower: dict[str, Any] = {name: width for name, width in widths.items() if getattr(shape, name)}
    return replace(
        shape,
        **narrower,
        rope_dim=8 if shape.kv_rank else shape.rope_dim,
        pretrained=None,
        vocab_size=min(shape.vocab_size, 1001),
        dim=32 * tp,
        ffn_dim=48 * tp,
        head_dim=8 if shape.has_attention else None,
        padding_idx=None if shape.padding_idx is None else 0,
    )
