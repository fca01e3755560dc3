"""From a plain model to a step that runs on this rank."""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.shards import WeightSource
from hyperlaunch.engine.toolchain import check_toolchain
from hyperlaunch.errors import InputError
from hyperlaunch.launch.machine import has_gpu_driver, why_no_gpu
from hyperlaunch.launch.schedulers import refuse_lone_process
from hyperlaunch.nn.slices import copy_slice
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.tasks.custom import custom_objective
from hyperlaunch.train.custom_loop import Step
from hyperlaunch.train.custom_loop_checks import check_for


def parallelize(
    model: nn.Module,
    config: PassConfig | None = None,
    *,
    global_batch_size: int,
    micro_batch_size: int,
    seq_len: int | None = None,
    objective: Callable[..., Any] | None = None,
    parallel_plan: Mapping[str, str] | None = None,
    packed: bool = False,
    device: str = "auto",
    seed: int = 0,
    fill: WeightSource | None = None,
    timeout_s: float = 600.0,
) -> Step:
    """A compiled, sharded training step for `model`, on the ranks that torchrun has started.

    The step copies its shards from the model, which must be the same on every rank and is left unchanged.
    For a model on the meta device, `fill(name, offsets, out)` gives each shard its values instead.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device={device} is not one of auto, cpu, cuda.")
    chosen = NEXT_TOKEN if objective is None else custom_objective(objective, {}, "objective=")
    if (seq_len is None) == chosen.has_sequences:
        fix = "needs seq_len. Give it" if seq_len is None else "has no size seq_len. Leave that out"
        raise InputError(f"The objective's batch {fix}.")
    if packed and not chosen.takes_tokens:
        raise InputError("An objective that declares its batch takes no packed one. Use packed=False.")
    seq_len = 1 if seq_len is None else seq_len
    if min(global_batch_size, micro_batch_size, seq_len) < 1:
        raise InputError("global_batch_size, micro_batch_size and seq_len must each be 1 or more.")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu" and has_gpu_driver():
            warnings.warn(
                f'Using the CPU: {why_no_gpu()}. device="cpu" accepts that, and device="cuda" refuses it.',
                stacklevel=2,
            )
    elif device == "cuda" and not torch.cuda.is_available():
        raise InputError("device=cuda, but torch sees no GPU. `hyperlaunch doctor` says why. Or use cpu.")
    config = config or PassConfig()
    if config.engine == "eager":
        raise InputError(
            "engine=eager takes the model over, and parallelize leaves yours unchanged. Train from a recipe, "
            "or use torch's fully_shard in your loop."
        )
    if config.passes.dump:
        raise InputError("passes.dump writes into a run folder, and parallelize has none. Remove it.")
    if config.offload.optimizer or config.offload.weights:
        raise InputError(
            "offload.optimizer and offload.weights need the optimizers of `hyperlaunch train`, and "
            "parallelize leaves the update to yours. Remove them; offload.activations works here."
        )
    if settings := config.chosen_by_memory:
        raise InputError(
            f"{settings[0]} needs to know all that a run holds, and parallelize does not see your optimizer "
            "or your loop. Use recompute.budget_mb, and true or false for fsdp.reshard_after_forward."
        )
    check_toolchain(config, device)
    if not torch.distributed.is_initialized():
        refuse_lone_process()
    world = World.join(device, timeout_s)
    batch = BatchShape(global_batch_size, micro_batch_size, seq_len, packed)
    fill = fill or _copying_from(model, world)
    plan = parallel_plan or getattr(model, "parallel_plan", None)
    step = Step.build(model, config, batch, world, fill=fill, objective=chosen, parallel_plan=plan, seed=seed)
    step.check = check_for(model, step.shards)
    step.guard_against_overflow()
    return step


def _copying_from(model: nn.Module, world: World) -> WeightSource:
    tensors = {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}
    digest = hashlib.blake2b()
    for name, x in tensors.items():
        if x.is_meta:
            raise InputError(
                f"{name} is on the meta device and has no values. Build the model on CPU, or pass fill=."
            )
        digest.update(x.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    if len(set(world.gather(digest.hexdigest()))) > 1:
        raise InputError(
            "The model's weights differ between ranks. Call torch.manual_seed before you build it."
        )
    return lambda name, offsets, out: copy_slice(tensors[name], offsets, out)
