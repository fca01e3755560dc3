"""Each process of a torchrun as one rank. Most tests play its part, and the last use the real one."""

import json
import os
import re
import signal
import sys
from contextlib import ExitStack

import psutil
import pytest

from hyperlaunch.cli.main import main
from hyperlaunch.launch.nodes import serve_store
from tests.launch.launchers import (
    ROOT,
    Launcher,
    all_gone,
    eventually,
    job_command,
    losses,
    take_note,
    train_command,
)
from tests.launch.namespaces import linked_hosts, why_unavailable

slow = pytest.mark.slow


def variables(rank, num_nodes, local_size, port=1, num_restarts=0):
    node, local_rank = divmod(rank, local_size)
    given = {"RANK": rank, "WORLD_SIZE": num_nodes * local_size, "GROUP_RANK": node, "LOCAL_RANK": local_rank}
    given |= {"GROUP_WORLD_SIZE": num_nodes, "LOCAL_WORLD_SIZE": local_size, "OMP_NUM_THREADS": 1}
    given |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    given |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_MAX_RESTARTS": 3}
    return {
        name: str(value) for name, value in (given | {"TORCHELASTIC_RESTART_COUNT": num_restarts}).items()
    }


@pytest.fixture
def start():
    """Starts every rank, as torchrun does: on one store, which keeps its keys from one start to the next."""
    store = serve_store(60)
    with ExitStack() as stack:

        def start(command, num_nodes=1, local_size=2, num_restarts=0, last_rank=(), **environment):
            ranks = []
            for rank in range(size := num_nodes * local_size):
                own = variables(rank, num_nodes, local_size, store.port, num_restarts) | environment
                ranks.append(
                    stack.enter_context(Launcher([*command, *last_rank * (rank == size - 1)], **own))
                )
            return ranks

        yield start


def statuses(ranks):
    return [rank.wait() for rank in ranks]


def output(ranks):
    return "".join(rank.output for rank in ranks)


@pytest.mark.ranks
def test_a_crash_is_shown_once_and_the_next_start_is_not_misled_by_the_old_keys(start, tmp_path):
    command = job_command("faults", f"run.dir={tmp_path}")
    ranks = start(command, FAULTS="raise none")
    assert statuses(ranks) == [1, 1]
    assert output(ranks).count("Traceback") == 1
    assert f"Rank 1 failed: ValueError: the [red]first[/red] cause\nIts log: {tmp_path}" in output(ranks)
    ranks = start(command, num_restarts=1, FAULTS="raise none")
    assert statuses(ranks) == [0, 0] and output(ranks) == "finished\n"
    assert "rank 1 meets none" in (tmp_path / "logs/rank1.log").read_text()
    assert not (tmp_path / ".lock").exists()


@pytest.mark.ranks
@slow
def test_bad_input_on_one_node_is_shown_once_on_each(start, tmp_path):
    ranks = start(train_command(f"run.dir={tmp_path}/run"), 2, 1, last_rank=("data.path=/missing.txt",))
    assert statuses(ranks) == [2, 2]
    assert re.search(r"^Node 1 \(.*\): data.path.*missing.txt", ranks[0].output, re.MULTILINE)
    assert [rank.output.count("missing.txt") for rank in ranks] == [1, 1] and "Traceback" not in output(ranks)
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=1", "unknown key train.step"),
        pytest.param("launch.nproc_per_node=4", "torchrun's --nproc-per-node=2 decides", marks=slow),
        pytest.param("train.global_batch_size=2", "does not divide", marks=slow),
        pytest.param("-m", "A sweep", marks=slow),
    ],
)
def test_bad_input_gets_one_message(start, tmp_path, override, message):
    ranks = start(train_command(f"run.dir={tmp_path}/run", override))
    assert statuses(ranks) == [2, 2]
    assert message in output(ranks) and output(ranks).count("\n") == 1


@pytest.mark.ranks
@slow
def test_a_torchrun_of_one_node_among_several_does_not_train_alone(start, tmp_path):
    ranks = start(job_command("faults", f"run.dir={tmp_path}"), SKYPILOT_NUM_NODES="2")
    assert statuses(ranks) == [2, 2] and output(ranks).startswith("With SKYPILOT_NUM_NODES=2, this")


@pytest.mark.ranks
@slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang", r"Rank 1 has been silent for 3 s .* It stands at .*jobs.py"),
        ("stall", r"Rank 1 has been silent for 3 s"),
        ("freeze", r"Rank 1 has been silent .* frozen"),
        ("exhaust", r"The run is out of memory"),
        ("kill", r"Rank 0 has lost another rank"),
    ],
)
def test_a_fault_is_named(start, tmp_path, fault, message):
    ranks = start(job_command("faults", f"run.dir={tmp_path}", "launch.timeout_s=3"), FAULTS=fault)
    assert ranks[0].wait() == 1
    eventually(lambda: re.search(message, output(ranks)))
    assert "Traceback" not in output(ranks)


@pytest.mark.ranks
@slow
def test_long_work_is_no_hang(start, tmp_path):
    command = job_command("faults", f"run.dir={tmp_path}", "launch.timeout_s=2")
    assert statuses(start(command, FAULTS="slow", PREPARE_S="3")) == [0, 0]


@pytest.mark.ranks
@slow
def test_the_folder_is_locked_and_a_signal_to_one_node_saves_all(start, tmp_path):
    command = job_command("count", f"run.dir={tmp_path}")
    ranks = start(command, 2, 1)
    facts = ranks[0].until(lambda: take_note(tmp_path))
    assert [rank["pids"][0] for rank in facts] == [rank.process.pid for rank in ranks]
    with Launcher(command) as second:
        assert second.wait() == 2 and "in use by another launch" in second.output
    ranks[1].process.terminate()
    assert statuses(ranks) == [143, 143]
    assert json.loads((tmp_path / "saved").read_text()) > 0
    assert [rank.output.count("Stopped by SIGTERM") for rank in ranks] == [1, 1]
    for rank in facts:
        os.kill(rank["pids"][1], signal.SIGKILL)


@pytest.mark.ranks
@slow
def test_a_run_in_a_bucket_resumes_after_a_rank_is_killed(start, bucket, unbroken):
    command = [*LONG, f"run.dir={bucket.url}/run"]
    ranks = start(command, 2, 1)
    ranks[0].until(lambda: "Saved" in ranks[0].output)
    ranks[1].process.kill()
    assert ranks[0].wait() == 1 and "Traceback" not in output(ranks)
    ranks = start(command, 2, 1, num_restarts=1)
    assert statuses(ranks) == [0, 0] and "step 1/" not in output(ranks)
    rows = map(json.loads, bucket.get("run/metrics.jsonl").splitlines())
    assert [row["loss"] for row in rows] == pytest.approx([loss for _, loss in unbroken], rel=1e-5)


@pytest.mark.ranks
@slow
def test_a_signal_during_the_preparation_ends_it_at_once(start, tmp_path):
    ranks = start(job_command("count", f"run.dir={tmp_path}/run"), PREPARE_S="600")
    ranks[0].until((tmp_path / "run/.lock").exists)
    ranks[0].process.terminate()
    assert statuses(ranks) == [143, 143] and output(ranks) == "Stopped by SIGTERM.\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks
@slow
def test_eval_and_verify_use_the_ranks_and_export_runs_once(start, tmp_path):
    data = ["data.eval_fraction=0.001", "eval.max_samples=8", "train.steps=2"]
    assert statuses(start(train_command(f"run.dir={tmp_path}/run", *data))) == [0, 0]
    program, row = (
        [sys.executable, "-m", "hyperlaunch"],
        json.loads((tmp_path / "run/eval.jsonl").read_text()),
    )
    ranks = start([*program, "eval", f"{tmp_path}/run"], 2, 1)
    assert statuses(ranks) == [0, 0] and output(ranks).count(f"{row['eval_loss']:.6f}"[:5]) == 1
    ranks = start([*program, "verify", *train_command()[3:]], 2, 1)
    assert statuses(ranks) == [0, 0] and "on one node" not in output(ranks)
    ranks = start([*program, "export", f"{tmp_path}/run", f"{tmp_path}/out", "--no-check"])
    assert statuses(ranks) == [0, 0] and ranks[1].output == "" and (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize("command", ["recipes", "--version", "+recipe=tiny --cfg", "eval --help"])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_command_that_needs_no_ranks_runs_in_the_first_process(command, rank, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ | variables(rank, 2, 2))
    try:
        assert main(command.split()) == 0
    except SystemExit as ended:
        assert ended.code == 0
    assert bool(capsys.readouterr().out) == (rank == 0)


def test_a_command_that_a_rank_starts_is_no_rank(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ | variables(1, 1, 2) | {"HYPERLAUNCH_RANK_PID": "1"})
    assert main(["recipes"]) == 0 and "tiny" in capsys.readouterr().out
    assert "WORLD_SIZE" not in os.environ


def test_half_of_torchruns_variables_are_refused(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert main(["+recipe=tiny"]) == 2 and "but RANK is not" in capsys.readouterr().err


def torchrun(command, *flags):
    return [sys.executable, "-m", "torch.distributed.run", *map(str, flags), *command[1:]]


def alone(command, *flags):
    return torchrun(command, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *flags)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The losses of `LONG` under the launcher."""
    folder = tmp_path_factory.mktemp("unbroken")
    with Launcher([*LONG, f"run.dir={folder}"], OMP_NUM_THREADS="1") as launcher:
        assert launcher.wait() == 0
    return losses(folder)


LONG = train_command("train.steps=300", "checkpoint.every=20")


@pytest.mark.ranks
@slow
def test_torchrun_gives_the_launchers_losses_through_a_sigterm(unbroken, tmp_path):
    command = alone([*LONG, f"run.dir={tmp_path}"])
    with Launcher(command) as first:
        first.until(lambda: len(losses(tmp_path)) >= 25)
        first.process.terminate()
        first.wait()
    last_step = losses(tmp_path)[-1][0]
    assert last_step < 300 and (tmp_path / f"checkpoints/step-{last_step:08}/manifest.json").exists()
    with Launcher(command) as second:
        assert second.wait() == 0
    assert losses(tmp_path) == unbroken


@pytest.mark.ranks
@slow
def test_two_hosts_resume_in_their_generated_folder_after_torchrun_restarts(unbroken, tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with linked_hosts() as hosts, ExitStack() as stack:
        flags = ["--nnodes=2", "--max-restarts=2", f"--master-addr={hosts[0].address}", "--master-port=29500"]
        environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        commands = [host.wrap(torchrun(LONG, *flags, f"--node-rank={at}")) for at, host in enumerate(hosts)]
        nodes = [stack.enter_context(Launcher(each, cwd=tmp_path, **environment)) for each in commands]
        folder = nodes[0].until(lambda: next(tmp_path.glob("runs/*"), None))
        nodes[0].until(lambda: len(losses(folder)) >= 45)
        psutil.Process(nodes[1].process.pid).children()[0].kill()
        assert statuses(nodes) == [0, 0]
        assert "Resum" in nodes[0].output
    assert list(tmp_path.glob("runs/*")) == [folder]
    assert [step for step, _ in losses(folder)] == list(range(1, 301))
    assert dict(losses(folder)) == pytest.approx(dict(unbroken), rel=1e-5)


@pytest.mark.ranks
@slow
def test_the_ranks_end_when_torchrun_is_killed(tmp_path):
    with Launcher(alone(job_command("count", f"run.dir={tmp_path}"))) as agent:
        facts = agent.until(lambda: take_note(tmp_path))
        agent.process.kill()
        eventually(lambda: all_gone(facts))
    assert not (tmp_path / ".lock").exists()
