"""Plans of a small model, from overrides."""

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.tasks.build import model_of

SMALL = [
    *("model.dim=64", "model.num_layers=2", "model.vocab_size=257", "inductor.mode=none"),
    *("train.seq_len=64", "train.global_batch_size=4", "train.micro_batch_size=1"),
]
# Two blocks of the 8B: planning costs by the node, whatever the sizes.
WIDE = ["+recipe=llama8b", "model.num_layers=2", "hardware=h100"]


def plan_of(*overrides, packed=False):
    job = Job(compose(overrides))
    return make_plan(job, model_of(job, weights=False), job.recipe.batch_shape(packed), machine_for(job))
