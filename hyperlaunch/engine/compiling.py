"""Whether `inductor.mode=auto` compiles. The job's size decides, and no clock, so each launch decides alike.

A GPU always compiles: several of its kernels exist only compiled, and its memory is planned for fused ones.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.layout import BatchShape

if TYPE_CHECKING:
    from hyperlaunch.models.built import BuiltModel

# Fused kernels save about 7 ns for each value that enters or leaves a matmul, and compiling takes about 40 s.
_LEAST_VALUES = 6e9
_VALUES_FOR_A_CALL = 16_000  # what calling a matmul's small ops one by one costs


def as_if_short(job: Job, device: str) -> Job:
    """The job as it runs if it is too short to gain by compiling."""
    config = job.recipe.pass_config
    if device != "cpu" or config.inductor.mode != "auto":
        return job
    return job.with_sections(pass_config=replace(config, inductor=replace(config.inductor, mode="none")))


def with_compiling_settled(
    job: Job, model: "BuiltModel", batch: BatchShape, num_steps: float, device: str, world_size: int
) -> Job:
    """`num_steps` are those of the whole run, also of the launches before this one."""
    num_micro_batches = num_steps * batch.global_batch_size / batch.micro_batch_size
    num_values = num_micro_batches * _values_in_a_micro_batch(model, batch) / world_size
    return as_if_short(job, device) if num_values < _LEAST_VALUES else job


def _values_in_a_micro_batch(model: "BuiltModel", batch: BatchShape) -> int:
    num_tokens, total = batch.micro_batch_size * batch.seq_len, 0
    of_tower = set(model.tower.parameters().values()) if model.tower else set()
    for name, weight in model.objective.beside(model.module).named_parameters():
        is_apart = weight in of_tower or ".lora_" in name or model.vocab_size in weight.shape
        if weight.dim() > 1 and not is_apart:
            total += num_tokens * sum(weight.shape[-2:]) + _VALUES_FOR_A_CALL
            total += weight.numel() if getattr(weight, "quantize", None) else 0  # Each use expands it.
    return total
