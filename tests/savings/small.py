"""A model that is just wide enough for blocks of quantized values, and for Float8."""

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.graph.capture.forward import capture
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.plan.estimate import target_of
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.tasks.build import model_of
from tests.train.runs import SMALL, small_run

WIDE = ["model.dim=64", "model.ffn_dim=128", "train.seq_len=32", "train.global_batch_size=4"]
WIDE += ["train.micro_batch_size=1"]
OFFLOADS = "offload.optimizer=true offload.activations=true offload.weights=true"
MIXTURE = "model.num_experts=4 model.expert_dim=16 model.router=sigmoid model.num_shared_experts=1"


def run_of(folder, name, keys=""):
    return small_run(folder, name, *WIDE, *keys.split())


def graph_of(keys):
    """The step of two ranks, after all passes."""
    given = dict(key.split("=") for key in (*SMALL, *WIDE, "hardware=cpu", *keys.split()))
    run = compose([f"{key}={value}" for key, value in given.items()])
    job = Job(run)
    model = model_of(job, weights=False)
    step = capture(model.module, target_of(job, run.batch_shape(False), machine_for(job)))
    PassPipeline.from_config(run.pass_config, model.parallel_plan).run(step)
    return step
