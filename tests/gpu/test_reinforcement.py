"""Runs that train on their own answers, on the stand-in."""

import math

import pytest

from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.sampling.sampler import Request
from tests.gpu.inputs import write_pretrained
from tests.gpu.running import call, plan_of, python
from tests.gpu.trace import Trace
from tests.reinforcement.making import REWARDS, overrides_of, write_model, write_prompts
from tests.train.runs import column

pytestmark = pytest.mark.rehearsal


@pytest.mark.parametrize(
    "keys",
    [
        "objective.kl_weight=0.1 objective.updates_per_step=2 generation.temperature=0.8",
        "tp.size=2 lora.rank=8 model.quantize=nf4",
    ],
)
def test_two_ranks_sample_and_train_the_same_model(tmp_path, keys):
    write_model(tmp_path / "base", hidden_size=64, intermediate_size=128)
    write_prompts(tmp_path / "prompts.jsonl")
    common = "launch.device=cuda launch.nproc_per_node=2 launch.max_restarts=0 optimizer.lr=0.02"
    overrides = overrides_of(tmp_path, "run", common, keys, "data.eval_fraction=0.2 train.seq_len=64")
    assert "highest held-out reward" in python("-m", "hyperlaunch", *overrides, values=True)
    assert max(column(tmp_path / "run", "sampler_gap")) < 0.05
    assert min(column(tmp_path / "run", "grad_norm")) > 0
    said = python("-m", "hyperlaunch", "verify", *overrides, values=True)
    assert "In bf16" in said and "computes what one process would" in said


def train_on_long_answers(*overrides):
    """The sampler takes its weights and writes a few tokens. The step then gets answers that fill rows."""
    from hyperlaunch.tasks.rollout_source import RolloutSource
    from tests.gpu import one_rank

    def of_step(source, number, records):
        sampler, ids = source.idle_sampler(), [1] * 8000
        sampler.load_weights(number - 1)
        sampler.sample([Request([1] * 200, 8, 2, 1.0, seed=0)])
        sampler.release()
        return [
            Rollout(group, record, [1] * 200, ids, [-1.0] * len(ids), False, number - 1, reward=float(n))
            for group, record in enumerate(records)
            for n in range(8)
        ]

    RolloutSource.of_step = of_step
    one_rank.main(4, *overrides)


def test_the_recipe_runs_in_the_memory_of_its_plan(tmp_path):
    overrides = [
        "+recipe=qwen3_4b_grpo",
        f"model.pretrained={write_pretrained(tmp_path / 'base', 'qwen3_4b')}",
    ]
    overrides += ["objective.prompts_per_step=4", "train.steps=5", f"run.dir={tmp_path}/run"]
    overrides.append(f"objective.rewards=[{REWARDS}.length]")
    plan, place = plan_of(*overrides), {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}
    mib = math.floor(plan.machine.memory_bytes / 2**20)
    call(train_on_long_answers, *overrides, "hardware=h100", variables=place, mib=mib, trace=tmp_path)
    trace, planned = Trace(tmp_path / "rank0.tsv"), plan.ranks[0]
    print(f"\n{trace.memory}; the plan has {planned.needs}")
    # The host waits for each sampled token and for the gap, and the sampler's memory comes and goes.
    assert [fault for fault in trace.faults() if "waits" not in fault and "allocates" not in fault] == []
    assert trace.memory.reserved_bytes <= planned.reserved_bytes + planned.sampling_bytes
