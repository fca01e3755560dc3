from dataclasses import replace
from types import SimpleNamespace

import torch

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train import setup
from tests.plan.planning import WIDE

GIB = 2**30


def test_a_choice_by_memory_leaves_what_other_programs_hold_on_any_rank(monkeypatch):
    job = Job(compose([*WIDE, "train.seq_len=32768"]))
    machine, model = replace(machine_for(job), memory_bytes=80 * GIB), model_of(job, weights=False)
    monkeypatch.setattr(setup, "machine_of_ranks", lambda *_: machine)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GIB)
    monkeypatch.setattr(
        setup,
        "make_plan",
        lambda *args: SimpleNamespace(target=SimpleNamespace(budgets=[args[3].memory_bytes])),
    )

    def planned_for(free_here, left_elsewhere):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_here, 80 * GIB))
        world = SimpleNamespace(
            device=torch.device("cuda"), local_size=8, size=8, gather=lambda own: [own, left_elsewhere]
        )
        return setup.agreed_budgets(job, model, job.recipe.batch_shape(False), world)[0]

    assert planned_for(78.5 * GIB, 80 * GIB) == 80 * GIB  # The rest is this rank's own.
    assert planned_for(50 * GIB, 80 * GIB) == (50 + 1 + machine.hardware.context_gib) * GIB
    assert planned_for(50 * GIB, 30 * GIB) == 30 * GIB
