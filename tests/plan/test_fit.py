import re

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.plan import fit
from hyperlaunch.tasks.build import model_of
from tests.plan.planning import SMALL, plan_of

pytestmark = pytest.mark.long


def check(*overrides):
    run = compose([*overrides, "launch.device=cpu", "launch.nproc_per_node=2"])
    job = Job(run)
    fit.refuse_if_too_large(job, model_of(job, weights=False), run.batch_shape(False), 2, run.hardware)


def test_plain_cases_are_decided_without_a_plan(monkeypatch):
    monkeypatch.setattr(fit, "make_plan", None)
    check(*SMALL)
    with pytest.raises(InputError, match=r"at least 59\.8 GiB .* more ranks .* train\.check_memory=false"):
        check("+recipe=llama8b", "hardware=cpu")


@pytest.mark.slow
def test_a_close_case_is_decided_by_the_plan_and_the_advice_helps():
    large = [*SMALL, "hardware=cpu", "train.micro_batch_size=2"]
    needed = plan_of(*large).fullest.peak_bytes / 2**30 / 0.92
    check(*large, f"hardware.memory_gib={1.01 * needed}")
    tight = [*large, f"hardware.memory_gib={0.99 * needed}"]
    with pytest.raises(InputError, match=r"needs about .*activations.* Try recompute") as refusal:
        check(*tight)
    ways = re.findall(r"(?:Try|; or) (.*?) \(needs", str(refusal.value))
    assert len(ways) == 2
    for way in [*ways, "train.micro_batch_size=1"]:
        check(*tight, *way.split())


@pytest.mark.slow
def test_the_copy_of_a_background_save_counts_on_cpus():
    saving = [*SMALL, "hardware=cpu", "checkpoint.every=2"]
    needs = plan_of(*saving).fullest.at_peak
    assert needs["checkpoint"] == pytest.approx(needs["weights"] + needs["optimizer"], rel=1e-3)
    tight = f"hardware.memory_gib={(sum(needs.values()) - needs['checkpoint'] / 2) / 2**30 / 0.92}"
    with pytest.raises(InputError, match=r"checkpoint [\d.]+ .iB.* checkpoint\.async=false"):
        check(*saving, tight)


@pytest.mark.parametrize(
    "layout",
    [
        "pp.stages=2 pp.schedule=gpipe",
        "cp.size=2 train.seq_len=4096 lora.rank=2",
        "model.vocab_size=50000 optimizer=sgd checkpoint.every=2",
    ],
)
def test_the_bounds_hold_the_plan_between_them(layout):
    plan = plan_of(*SMALL, "hardware=cpu", *layout.split())
    given = (plan.job, model_of(plan.job), plan.target)
    assert sum(fit.least_bytes(*given).values()) <= plan.fullest.peak_bytes <= fit.most_bytes(*given)
