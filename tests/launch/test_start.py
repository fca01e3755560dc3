"""One node, with real ranks."""

import ipaddress
import os
import signal
import time

import psutil
import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.launch.machine import count_cores
from hyperlaunch.launch.schedulers import refuse_uncounted_nodes
from hyperlaunch.launch.start import launch
from tests.launch.launchers import Launcher, all_gone, eventually, job_command, take_note


def two_ranks(job, folder, *overrides, **environment):
    return Launcher(
        job_command(job, f"run.dir={folder}", "launch.nproc_per_node=2", *overrides), **environment
    )


@pytest.mark.ranks
def test_each_fault_is_blamed_on_its_rank_and_restarts_the_run(tmp_path):
    folder = tmp_path / "a run=[1], é"
    limits = ("launch.timeout_s=2", "launch.max_restarts=4")
    with two_ranks("faults", folder, *limits, FAULTS="kill raise hang freeze slow") as launcher:
        assert launcher.wait() == 0
        killed, raised, hung, frozen, slow = launcher.output.split("Restarting from the last checkpoint")
    assert "Rank 1 was killed by SIGKILL" in killed and "out of memory" in killed
    assert "Rank 1 failed: ValueError: the [red]first[/red] cause" in raised
    assert raised.count("Traceback") == 1 and f"{folder}/logs/rank1.log" in raised
    assert "Rank 1 has been silent for 2 s" in hung and "jobs.py" in hung
    assert "Rank 1 has been silent for 2 s" in frozen and "frozen" in frozen
    assert slow.split() == ["(4", "of", "4).", "finished"]
    assert not any("Rank 0" in part or "peer" in part for part in (killed, raised, hung, frozen))
    for rank in (0, 1):
        log = (folder / f"logs/rank{rank}.log").read_text()
        assert f"rank {rank} meets kill" in log and f"rank {rank} meets slow" in log
        assert "in faults" in log.partition("meets hang")[2].partition("meets freeze")[0]


@pytest.mark.ranks
def test_a_hang_in_long_work_is_noticed_and_running_out_of_memory_gets_advice(tmp_path):
    command = job_command("faults", f"run.dir={tmp_path}", "launch.timeout_s=2")
    with Launcher(command, FAULTS="stall spin exhaust") as launcher:
        assert launcher.wait() == 1
        stalled, spun, exhausted = launcher.output.split("Restarting from the last checkpoint")
    assert all("Rank 0 has been silent for 2 s" in part and "jobs.py" in part for part in (stalled, spun))
    assert "out of memory" in exhausted and "recompute.policy=full" in exhausted
    assert "Traceback" not in exhausted


@pytest.mark.ranks
def test_a_failure_that_stays_is_shown_once_and_uses_up_the_restarts(tmp_path):
    command = job_command("faults", f"run.dir={tmp_path}", "launch.max_restarts=1")
    with Launcher(command, FAULTS="raise") as launcher:
        assert launcher.wait() == 1
        assert launcher.output.count("Traceback") == launcher.output.count("Rank 0 failed") == 1
        assert "launch.max_restarts=1 is used up" in launcher.output
    assert (tmp_path / "logs/rank0.log").read_text().count("meets raise") == 2


@pytest.mark.ranks
def test_a_refusal_is_one_message_and_no_restart(tmp_path):
    with two_ranks("faults", tmp_path, FAULTS="refuse") as launcher:
        assert launcher.wait() == 2
        assert launcher.output == "Rank 1: data.path is wrong. Mend it.\n"


@pytest.mark.ranks
@pytest.mark.fresh
def test_ctrl_c_saves_and_the_run_kept_to_loopback_its_cores_and_its_folder(tmp_path):
    with two_ranks("count", tmp_path) as launcher:
        facts = launcher.until(lambda: take_note(tmp_path))
        with two_ranks("count", tmp_path) as second:
            assert second.wait() == 2
            assert f"in use by another launch (process {launcher.process.pid} on" in second.output
        launcher.press_ctrl_c()
        assert launcher.wait() == 130
        assert "Traceback" not in launcher.output
    assert (tmp_path / "saved").exists()
    eventually(lambda: all_gone(facts))
    for rank in facts:
        assert rank["threads"] == max(1, count_cores() // 2)
        assert rank["listening"] and all(ipaddress.ip_address(ip).is_loopback for ip in rank["listening"])


@pytest.mark.ranks
def test_a_killed_launcher_takes_even_a_stopped_rank_and_its_children_along(tmp_path):
    with Launcher(job_command("count", f"run.dir={tmp_path}")) as launcher:
        facts = launcher.until(lambda: take_note(tmp_path))
        os.kill(facts[0]["pids"][0], signal.SIGSTOP)
        launcher.process.kill()
        eventually(lambda: all_gone(facts))
    # The lock went with it. A scheduler's second signal does not cut the save short.
    with Launcher(job_command("count", f"run.dir={tmp_path}"), SAVE_S="1") as launcher:
        facts = launcher.until(lambda: take_note(tmp_path))
        launcher.process.send_signal(signal.SIGUSR1)
        launcher.until(lambda: "SIGUSR1" in launcher.output)
        launcher.process.terminate()
        os.kill(facts[0]["pids"][0], signal.SIGTERM)
        assert launcher.wait() == 128 + signal.SIGUSR1
    assert (tmp_path / "saved").exists()


@pytest.mark.ranks
@pytest.mark.fresh
@pytest.mark.parametrize("has_thread", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ranks_are_forked_unless_a_thread_runs(tmp_path, has_thread):
    """A fork keeps the interpreter's random seed for hashes."""
    thread = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    (tmp_path / "sitecustomize.py").write_text(thread * has_thread)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = job_command("count", f"run.dir={tmp_path}/run", "launch.nproc_per_node=4")
    with Launcher(command, PYTHONPATH=path, PYTHONHASHSEED="random") as launcher:
        facts = launcher.until(lambda: take_note(tmp_path / "run"))
        (tmp_path / "run/enough").touch()
        assert launcher.wait() == 0
    assert len({rank["hash"] for rank in facts}) == (4 if has_thread else 1)
    for index, rank in enumerate(facts):
        assert (rank["local_rank"], rank["family"]) == (index, [launcher.process.pid, rank["pids"][0]])


@pytest.mark.ranks
def test_a_second_ctrl_c_does_not_wait_for_the_save(tmp_path):
    with Launcher(job_command("count", f"run.dir={tmp_path}"), SAVE_S="600") as launcher:
        facts = launcher.until(lambda: take_note(tmp_path))
        launcher.press_ctrl_c()
        launcher.until(lambda: "Ctrl-C again" in launcher.output)
        time.sleep(0.4)
        launcher.press_ctrl_c()
        assert launcher.wait() == 130
        assert "without saving" in launcher.output
    eventually(lambda: all_gone(facts))


@pytest.mark.ranks
@pytest.mark.fresh
def test_a_signal_or_a_refusal_in_the_preflight_leaves_nothing(tmp_path):
    def refuse(job, world_size):
        raise InputError(f"not on {world_size} ranks")

    def interrupt(job, world_size):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    before = psutil.Process().children(), signal.getsignal(signal.SIGTERM)
    run = compose([f"run.dir={tmp_path}/runs/new", "launch.device=cpu", "launch.nproc_per_node=2"])
    with pytest.raises(InputError, match="not on 2 ranks"):
        launch(Job(run), "tests.launch.jobs:count", preflight=refuse)
    assert launch(Job(run), "tests.launch.jobs:count", preflight=interrupt) == 143
    assert (psutil.Process().children(), signal.getsignal(signal.SIGTERM)) == before
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "nnodes"),
    [
        ("WORLD_SIZE=2 RANK=1", "1"),
        ("WORLD_SIZE=16", "1"),
        ("PET_NNODES=2", "1"),
        ("PET_NNODES=1:4", "1"),
        ("PET_NNODES=4", "2"),
        ("SLURM_NNODES=2", "1"),
        ("SLURM_STEP_NUM_TASKS=16", "2"),
        ("OMPI_COMM_WORLD_SIZE=2", "1"),
        ("SKYPILOT_NUM_NODES=2", "1"),
        ("NODE_RANK=1", "1"),
    ],
)
def test_one_of_several_copies_does_not_train_alone(tmp_path, monkeypatch, variables, nnodes):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    run = compose([f"run.dir={tmp_path}/run", f"launch.nnodes={nnodes}"])
    with pytest.raises(InputError, match=f"With {variables}, .*launch.rdzv_endpoint"):
        launch(Job(run), "tests.launch.jobs:missing")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "nnodes"),
    [
        ("WORLD_SIZE=1 RANK=0 PET_NNODES=1", "1"),
        ("WORLD_SIZE=8 RANK=0 PET_NNODES=1 PET_NPROC_PER_NODE=8", "1"),  # a PyTorchJob with one pod
        ("SLURM_NNODES=1 SLURM_NTASKS=8 SLURM_PROCID=0", "1"),  # A batch script, which runs once.
        ("WORLD_SIZE=16 RANK=8 PET_NNODES=2 PET_NODE_RANK=1", "2"),
        ("SLURM_NNODES=3 SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=2", "1:4"),
    ],
)
def test_copies_that_the_run_counts_may_start(monkeypatch, variables, nnodes):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert refuse_uncounted_nodes(compose([f"launch.nnodes={nnodes}"]).launch) is None


def test_several_nodes_need_an_endpoint(tmp_path):
    run = compose([f"run.dir={tmp_path}/run", "launch.nnodes=2", "launch.device=cpu"])
    with pytest.raises(InputError, match=r"needs launch\.rdzv_endpoint"):
        launch(Job(run), "tests.launch.jobs:count")
