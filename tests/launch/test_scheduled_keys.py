"""The `launch` keys that come from torchrun, or from its `PET_*` variables."""

import os
from contextlib import ExitStack

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.errors import InputError
from hyperlaunch.launch.scheduled_keys import with_scheduled_keys
from tests.launch.launchers import Launcher, free_port, job_command, take_note
from tests.launch.test_torchrun import variables


def launch_keys(monkeypatch, environment, overrides=""):
    if isinstance(environment, str):
        environment = dict(f"PET_{each}".split("=") for each in environment.split())
    monkeypatch.setattr(os, "environ", os.environ | environment)
    overrides = ["+recipe=tiny", *overrides.split()]
    return with_scheduled_keys(compose(overrides), overrides).launch


@pytest.mark.parametrize(
    ("environment", "overrides", "expected"),
    [
        ("", "", {"nnodes": "1", "nproc_per_node": 2, "rdzv_endpoint": None}),
        (
            "NNODES=2 NPROC_PER_NODE=8 NODE_RANK=1 MASTER_ADDR=job-node-0-0.job MASTER_PORT=23456",
            "",
            {"nnodes": "2", "nproc_per_node": 8, "rdzv_endpoint": "job-node-0-0.job:23456"},
        ),
        ("NNODES=2 MASTER_ADDR=fd00::1", "", {"rdzv_endpoint": "[fd00::1]:29500"}),
        (
            "NNODES=1:4 RDZV_BACKEND=c10d RDZV_ENDPOINT=worker-0:23456 MASTER_ADDR=other MAX_RESTARTS=100",
            "",
            {"nnodes": "1:4", "rdzv_endpoint": "worker-0:23456", "max_restarts": 100},
        ),
        (
            "NNODES=1 MASTER_ADDR=job-0 NPROC_PER_NODE=auto",
            "",
            {"rdzv_endpoint": None, "nproc_per_node": None},
        ),
        ("NPROC_PER_NODE=gpu", "", {"nproc_per_node": None, "device": "cuda"}),
        ("NPROC_PER_NODE=cpu", "", {"nproc_per_node": None, "device": "cpu"}),
        (
            "NNODES=2 NPROC_PER_NODE=8 MASTER_ADDR=job-0",
            "launch.nproc_per_node=4 launch={rdzv_endpoint:own}",
            {"nnodes": "2", "nproc_per_node": 4, "rdzv_endpoint": "own"},
        ),
    ],
)
def test_the_variables_win_over_the_recipe_and_yield_to_the_command_line(
    monkeypatch, environment, overrides, expected
):
    launch = launch_keys(monkeypatch, environment, overrides)
    assert {name: getattr(launch, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("NNODES=2", "Name one of them in PET_MASTER_ADDR"),
        ("NNODES=4:2", "From PET_NNODES: launch.nnodes=4:2 is not a node count"),
        ("NPROC_PER_NODE=xpu", "PET_NPROC_PER_NODE=xpu cannot be used"),
        ("NPROC_PER_NODE=0", "From PET_NPROC_PER_NODE: .* too small"),
        ("NNODES=2 MASTER_ADDR=a MASTER_PORT=http", "PET_MASTER_PORT=http"),
        ("NNODES=2 RDZV_BACKEND=etcd RDZV_ENDPOINT=a:2379", "PET_RDZV_BACKEND=etcd"),
        ("NNODES=2 STANDALONE=1", "PET_STANDALONE"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, environment, message):
    with pytest.raises(InputError, match=message):
        launch_keys(monkeypatch, environment)


def test_torchruns_numbers_take_the_place_of_the_recipes(monkeypatch, capsys):
    launch = launch_keys(monkeypatch, variables(0, 3, 4), "launch.nnodes=1:4 launch.timeout_s=5")
    assert (launch.nnodes, launch.nproc_per_node, launch.timeout_s) == ("3", 4, 5)
    note = "torchrun's --nproc-per-node=4 takes the place of the recipe's launch.nproc_per_node=2.\n"
    assert capsys.readouterr().err == note


@pytest.mark.parametrize("key", ["nnodes=1", "nproc_per_node=2", "max_restarts=9", "rdzv_endpoint=a"])
def test_a_typed_key_that_torchrun_has_decided_otherwise_is_refused(monkeypatch, key):
    with pytest.raises(InputError, match=f"launch.{key} cannot apply: torchrun's --"):
        launch_keys(monkeypatch, variables(0, 3, 4), f"launch.{key}")


@pytest.mark.ranks
@pytest.mark.slow
def test_two_launchers_meet_through_the_variables_and_the_first_node_has_rank_0(tmp_path):
    common = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_MASTER_ADDR": "127.0.0.1"}
    common |= {"PET_MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        command = job_command("count", f"run.dir={tmp_path}")
        first = stack.enter_context(Launcher(command, PET_NODE_RANK="0", **common))
        first.until((tmp_path / ".lock").exists)
        second = stack.enter_context(Launcher(command, PET_NODE_RANK="1", **common))
        facts = first.until(lambda: take_note(tmp_path))
        (tmp_path / "enough").touch()
        assert first.wait() == second.wait() == 0
    assert [rank["family"][0] for rank in facts] == [first.process.pid, second.process.pid]


@pytest.mark.ranks
@pytest.mark.slow
def test_with_requeue_a_missing_node_has_a_status_of_its_own(tmp_path):
    keys = ["launch.nnodes=2", f"launch.rdzv_endpoint=127.0.0.1:{free_port()}", "launch.timeout_s=1"]
    with Launcher(job_command("count", f"run.dir={tmp_path}", *keys), HYPERLAUNCH_REQUEUE="1") as node:
        assert node.wait() == os.EX_TEMPFAIL and "Only 1 of 2 nodes came" in node.output
