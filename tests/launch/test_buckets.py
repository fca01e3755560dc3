"""Real launchers whose nodes share nothing but a bucket."""

import json
import secrets
import signal
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from hyperlaunch.cli.main import main
from tests.launch.launchers import SMALL_TRAINING, Launcher, free_port, losses, train_command

pytestmark = [pytest.mark.ranks, pytest.mark.slow]


@pytest.fixture
def start(bucket, tmp_path_factory):
    """Each launcher has an empty disk."""
    secret = secrets.token_hex(16)
    with ExitStack() as stack:

        def start(*overrides, command=train_command):
            disk = tmp_path_factory.mktemp("disk")
            own = {"TMPDIR": str(disk), "HYPERLAUNCH_CACHE": str(disk / "cache"), "OMP_NUM_THREADS": "1"}
            launcher = Launcher(
                command(f"run.dir={bucket.url}/run", *overrides), HYPERLAUNCH_SECRET=secret, **own
            )
            return stack.enter_context(launcher)

        yield start


def in_bucket(bucket):
    return [
        (row["step"], row["loss"]) for row in map(json.loads, bucket.get("run/metrics.jsonl").splitlines())
    ]


def test_two_nodes_stop_and_resume_on_empty_disks_and_on_another_layout(bucket, start, tmp_path):
    def two_nodes(*overrides):
        keys = "launch.nnodes=2", "launch.nproc_per_node=1", f"launch.rdzv_endpoint=127.0.0.1:{free_port()}"
        return [start(*keys, *constant, *overrides) for _ in range(2)]

    constant = ["checkpoint.every=0"]
    nodes = two_nodes("train.steps=1000000")
    nodes[0].until(lambda: any("step 10/" in node.output for node in nodes))
    second = start(*constant, "train.steps=1000000")
    assert second.wait() == 2 and "is in use by another launch" in second.output
    nodes[1].process.send_signal(signal.SIGTERM)
    assert [node.wait() for node in nodes] == [143, 143]
    stopped = len(in_bucket(bucket))
    assert f"run/checkpoints/step-{stopped:08d}/manifest.json" in bucket.keys("run/")
    assert len(bucket.keys("run/logs/")) == 2 and not bucket.keys("run/.lease")

    bucket.requests.clear()
    assert [node.wait() for node in two_nodes(f"train.steps={stopped + 2}")] == [0, 0]
    fetched = sum(x.num_bytes for x in bucket.requests if x.method == "GET" and x.key.endswith(".distcp"))
    shards = [key for key in bucket.keys(f"run/checkpoints/step-{stopped:08d}/") if key.endswith(".distcp")]
    assert fetched < 1.1 * sum(len(bucket.get(key)) for key in shards)

    rest = *constant, f"train.steps={stopped + 4}"
    unbroken = start(*rest, f"run.dir={tmp_path}")
    assert start(*rest).wait() == unbroken.wait() == 0
    assert [step for step, _ in in_bucket(bucket)] == list(range(1, stopped + 5))
    assert dict(in_bucket(bucket)) == pytest.approx(dict(losses(tmp_path)), rel=1e-3)


def test_a_slow_bucket_is_no_hang(bucket, start):
    bucket.before = lambda method, key: time.sleep(16 * (method == "PUT" and key.endswith("1_0.distcp")))
    run = start("train.steps=2", "launch.nproc_per_node=2", "launch.timeout_s=8", "launch.max_restarts=0")
    assert run.wait() == 0
    assert run.output.index("for the checkpoint of step 2 to reach") < run.output.index("Saved checkpoints")


def test_a_signal_does_not_wait_for_a_download(bucket, start):
    def hold_back(method, key):
        if method == "GET" and key == "a.txt":
            asked.set()
            ended.wait(60)

    asked, ended, bucket.before = threading.Event(), threading.Event(), hold_back
    run = start("launch.nproc_per_node=1", f"data.path={bucket.put('a.txt', b'a text')}")
    run.until(asked.is_set)
    run.process.send_signal(signal.SIGTERM)
    try:
        assert run.process.wait(15) == 143
    finally:
        ended.set()
    assert "Traceback" not in run.output


def test_under_torchrun(bucket, start):
    def command(*overrides):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return [*torchrun, *meeting, "-m", "hyperlaunch", *SMALL_TRAINING, *overrides]

    assert start("train.steps=2", command=command).wait() == 0
    assert len(in_bucket(bucket)) == 2 and len(bucket.keys("run/logs/")) == 2
    assert not bucket.keys("run/.lease")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("run.dir=s3://absent/run", "a bucket that does not exist"),
        ("run.dir=memory://run", "cannot keep a run"),
        ("run.dir=s3://absent/run launch.nnodes=2 launch.nproc_per_node=1", "same HYPERLAUNCH_SECRET"),
    ],
)
def test_refusals_come_before_any_rank(bucket, overrides, message, capsys, monkeypatch):
    monkeypatch.delenv("HYPERLAUNCH_SECRET", raising=False)
    assert main([*SMALL_TRAINING, *overrides.split()]) == 2
    assert message in capsys.readouterr().err
