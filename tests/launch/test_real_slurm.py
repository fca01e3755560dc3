"""The batch script under Slurm's own daemons, with two nodes on loopback.

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
"""

import os
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.launch.cluster.slurm import slurm_script
from tests.launch.launchers import ROOT, SMALL_TRAINING, eventually, free_port, losses

pytestmark = [pytest.mark.slow, pytest.mark.ranks]

NODES = ("no-such-host-1", "no-such-host-2")
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


class Cluster:
    def __init__(self, folder):
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}
        self.environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])

    def call(self, *command, check=True):
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def submit(self, overrides, time_limit):
        Path("job.sh").write_text(slurm_script(compose(overrides), overrides))
        return self.call("sbatch", "--parsable", "--output=job.out", f"--time={time_limit}", "job.sh").strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.call("scontrol", "show", "job", job))[1]

    def await_end(self, job):
        """The job's last state. Slurm would hold a requeued one back for two minutes."""

        def last_state():
            state = self.field(job, "JobState")
            if state == "PENDING" and self.field(job, "Reason") == "BeginTime":
                time.sleep(11)  # Until the credential of its last start has expired.
                self.call("scontrol", "update", f"job={job}", "StartTime=now", check=False)
            time.sleep(0.5)
            return state not in ("PENDING", "RUNNING", "COMPLETING", "CONFIGURING") and state

        return eventually(last_state)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("it needs root, slurmctld, slurmd, slurm-client and munge")
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
        nodes = [
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs=1"
            for name in NODES
        ]
        config = CONFIG.format(folder=folder, port=free_port(), nodes="\n".join(nodes))
        (folder / "slurm.conf").write_text(config)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        cluster = Cluster(folder)

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=cluster.environment))
            stack.callback(daemon.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        eventually((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for name in NODES:
            start("slurmd", "-D", "-N", name)
        eventually(lambda: cluster.call("sinfo", "-hN", "-o%t", check=False).split() == ["idle", "idle"])
        yield cluster
        cluster.call("scancel", "--full", "--signal=KILL", "--partition=main", check=False)
        eventually(lambda: not cluster.call("squeue", "--noheader"))
        print(*(file.read_text() for file in tmp_path.glob("job.out")))


def test_two_nodes_meet_save_at_the_signal_and_resume_when_requeued(cluster, tmp_path):
    Path("my.yaml").write_text("defaults: [tiny]\ntrain.steps: 1000000\n")
    keys = ["launch.nnodes=2", "launch.nproc_per_node=1", "launch.timeout_s=60", "run.dir=run"]
    job = cluster.submit(["+recipe=my.yaml", *SMALL_TRAINING[1:], *keys], time_limit=60)
    eventually(lambda: losses(tmp_path / "run") or cluster.field(job, "JobState") == "FAILED")
    cluster.call("scancel", "--batch", "--signal=USR1", job)
    eventually(lambda: cluster.field(job, "Restarts") == "1")
    num_steps = len(losses(tmp_path / "run")) + 2
    Path("my.yaml").write_text(f"defaults: [tiny]\ntrain.steps: {num_steps}\n")
    assert cluster.await_end(job) == "COMPLETED"
    assert [step for step, _ in losses(tmp_path / "run")] == list(range(1, num_steps + 1))
    assert f"Resuming after step {num_steps - 2}" in Path("job.out").read_text()


def test_a_time_limit_that_leaves_no_time_for_a_step_ends_the_job(cluster):
    Path("slow.py").write_text("import time\n\ndef model():\n    time.sleep(300)\n")
    job = cluster.submit(["model._target_=slow.model", "launch.device=cpu", "run.dir=run"], time_limit=5)
    assert cluster.await_end(job) == "FAILED"
    assert cluster.field(job, "Restarts") == "1"
    assert "Submit with a longer --time" in Path("job.out").read_text()
