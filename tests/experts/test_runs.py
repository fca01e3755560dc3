"""Whole runs of a mixture: verifying, resuming, planning and learning."""

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.plan.captures import Captures
from hyperlaunch.plan.changes import sketch_of
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.plan.search import candidates
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.observed import observe
from tests.plan.planning import SMALL, plan_of
from tests.ranks import on_ranks
from tests.train.runs import column, run_here, small_run
from tests.train.test_layouts import in_turn

MIXTURE = "model.num_experts=4 model.expert_dim=8 model.router=sigmoid model.num_shared_experts=1"
BALANCED = f"{MIXTURE} moe.aux_loss_weight=0.3 moe.z_loss_weight=0.1 moe.bias_rate=0.05"


@pytest.mark.slow
@pytest.mark.ranks
def test_each_objective_passes_verify_with_balancing(tmp_path):
    texts = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in random_pairs(60)]
    data = f"data.path={save(tmp_path / 'texts.jsonl', texts)}"
    save_random(tmp_path / "teacher", "mixtral")
    layouts = [
        f"{data} ep.size=2 lora.rank=2 recompute.policy=full",
        "objective=dpo ep.size=2 ep.mode=all_to_all",
        f"objective=distill objective.teacher={tmp_path}/teacher {data} ep.size=2",
        f"objective._target_=tests.objectives.own.focal {data} cp.size=2",
    ]
    jobs = [(verify, run_of(tmp_path, "unused", f"{BALANCED} {keys}")) for keys in layouts]
    for said in on_ranks(2, in_turn, jobs)[0]:
        assert said.endswith("The layout computes what one process would.\n")


@pytest.mark.ranks
def test_a_run_resumes_on_another_ep_size_with_its_bias(tmp_path):
    keys = BALANCED.split()
    run_here(train, small_run(tmp_path, "whole", *keys))
    parts = (("train.steps=2", "ep.size=2"), ("train.steps=4", "pp.stages=2"))
    on_ranks(2, in_turn, [(train, small_run(tmp_path, "parts", *keys, *part)) for part in parts])
    run_here(train, small_run(tmp_path, "parts", *keys))
    for name in ("loss", "grad_norm", "moe_aux_loss", "moe_z_loss", "moe_max_load"):
        assert column(tmp_path / "parts", name) == pytest.approx(column(tmp_path / "whole", name), rel=1e-4)


@pytest.mark.slow
@pytest.mark.ranks
def test_the_plans_memory_holds_under_even_and_one_sided_routing():
    common = [
        "hardware=cpu",
        "ep.size=2",
        "train.seq_len=1024",
        "train.global_batch_size=4",
        "inductor.mode=none",
    ]
    commands = [
        [
            *common,
            "model._target_=tests.experts.mixtures.Own",
            f"+model.args.favoured={favoured}",
            f"ep.mode={mode}",
        ]
        for mode in ("all_gather", "all_to_all")
        for favoured in ("[]", "[0,1]")
    ]
    commands.append([*SMALL, "hardware=cpu", "ep.size=2", *BALANCED.split(), "recompute.policy=selective"])
    ranks = on_ranks(2, observe, commands)
    for index, command in enumerate(commands):
        planned = plan_of(*command).ranks[0].peak_bytes
        assert planned == pytest.approx(max(rank[index][1] for rank in ranks), rel=0.05), command


@pytest.mark.slow
def test_the_search_varies_ep_within_the_experts():
    job = Job(compose([*SMALL, *MIXTURE.split(), "hardware=h100", "train.global_batch_size=8"]))
    machine = machine_for(job)
    sketch = sketch_of(job, Captures(model_of(job, weights=False)), False, machine)
    assert {each.target.mesh.ep for each in candidates(job, sketch, False, machine, ())} == {1, 2, 4}


@pytest.mark.parametrize(
    ("recipe", "count"), [("qwen3_30b_a3b", 30_532_122_624), ("deepseek_v3", 671_026_404_352)]
)
def test_a_recipe_has_the_published_number_of_parameters(recipe, count):
    model = model_of(Job(compose([f"+recipe={recipe}"])))
    assert sum(x.numel() for x in model.module.parameters()) == count


@pytest.mark.slow
def test_tiny_moe_learns_and_balancing_lowers_its_worst_load(tmp_path):
    for name, keys in (("on", []), ("off", ["moe.aux_loss_weight=0", "moe.bias_rate=0"])):
        run_here(
            train, compose(["+recipe=tiny_moe", f"run.dir={tmp_path / name}", "inductor.mode=none", *keys])
        )
    losses, (on, off) = column(tmp_path / "on"), (column(tmp_path / x, "moe_max_load") for x in ("on", "off"))
    assert losses[-1] < 0.5 * losses[0]
    assert sum(on[-10:]) < 0.8 * min(sum(on[:10]), sum(off[-10:]))
