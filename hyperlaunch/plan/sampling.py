"""What a run that samples needs beside its step."""

from dataclasses import dataclass

from hyperlaunch.config.job import Job
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.plan.machine import Machine


@dataclass(frozen=True)
class SamplingPlan:
    """On each rank. With a server, both are 0."""

    weight_bytes: int
    cache_bytes: int

    def beyond_the_step(self, step_bytes: int, between_steps_bytes: int, on_gpu: bool) -> int:
        """The sampler works between steps. On CPUs its weights stay, and a GPU's are freed for each step."""
        if on_gpu:
            return max(between_steps_bytes + self.weight_bytes + self.cache_bytes - step_bytes, 0)
        return self.weight_bytes + max(between_steps_bytes + self.cache_bytes - step_bytes, 0)


def plan_sampling(job: Job, model: BuiltModel, target: CompileSpec, machine: Machine) -> SamplingPlan | None:
    if not job.recipe.objective.is_online and not job.recipe.eval.prompts:
        return None
    from hyperlaunch.sampling.memory import sampler_bytes

    gpu_bytes = machine.memory_bytes if machine.hardware.device == "cuda" else None
    return SamplingPlan(*sampler_bytes(job, model, target.dtype, machine.world_size, gpu_bytes))
