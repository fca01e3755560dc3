"""What a run that samples needs beside its step."""

from dataclasses import dataclass

from hyperlaunch.config.job import Job
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.plan.machine import Machine, runtime_bytes
from hyperlaunch.rollouts.setup import reward_model_folder


@dataclass(frozen=True)
class SamplingPlan:
    """On each rank. With a server, the sampler's weights and cache are 0."""

    weight_bytes: int
    cache_bytes: int
    reward_model_bytes: int  # It stays during the step.

    def beyond_the_step(self, step_bytes: int, between_steps_bytes: int, on_gpu: bool) -> int:
        """The sampler works between steps. On CPUs its weights stay, and a GPU's are freed for each step."""
        staying = self.reward_model_bytes + (0 if on_gpu else self.weight_bytes)
        freed = self.cache_bytes + (self.weight_bytes if on_gpu else 0)
        return staying + max(between_steps_bytes + freed - step_bytes, 0)


def plan_sampling(job: Job, model: BuiltModel, target: CompileSpec, machine: Machine) -> SamplingPlan | None:
    if not job.recipe.objective.is_online and not job.recipe.eval.prompts:
        return None
    from hyperlaunch.sampling.memory import sampler_bytes

    gpu_bytes = machine.memory_bytes if machine.hardware.device == "cuda" else None
    sampler = sampler_bytes(job, model, target.dtype, machine.world_size, gpu_bytes)
    return SamplingPlan(sampler.weights, sampler.cache, _reward_model_bytes(job, machine))


def _reward_model_bytes(job: Job, machine: Machine) -> int:
    """It runs in a process of its own, which on a GPU has its own CUDA context."""
    folders = reward_model_folder(job.recipe.objective, weights=False)
    if not folders:
        return 0
    from hyperlaunch.rollouts.reward_model import reward_model_bytes

    (folder,), hardware = folders.values(), machine.hardware
    own = reward_model_bytes(folder, job.recipe.train.seq_len, on_gpu=hardware.device == "cuda")
    return own + runtime_bytes(hardware, num_communicators=0)
