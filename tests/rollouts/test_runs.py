"""Rewards and environments in runs on real ranks."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.data.making import write_records, write_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.ranks, pytest.mark.fresh]

OWN = """
import os, pathlib, re

class Echo:
    def reply(self, messages):
        return "Again."

def letters(completions):
    return [sum(map(str.isalpha, str(each))) for each in completions]

def fails(prompts, level):
    return [1 / each for each in level]

def hangs(prompts):
    pathlib.Path("draft").write_text(f"{os.getpid()} {os.getppid()}")
    os.rename("draft", "pids")
    re.match("(a+)+b", "a" * 99)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    write_records(tmp_path / "p.jsonl", [{"prompt": "cat?", "level": 1}, {"prompt": "sat?", "level": 0}])
    keys = [
        "+recipe=tiny",
        "objective=grpo",
        "objective.prompts_per_step=2",
        "data.path=p.jsonl",
        "run.dir=run",
    ]
    keys += ["inductor.mode=none", "launch.device=cpu", "train.steps=1", "model.num_layers=1", "model.dim=32"]
    return lambda *more: [sys.executable, "-m", "hyperlaunch", *keys, *more]


def test_only_the_models_turns_count(tmp_path, command):
    folder = write_tokenizer(tmp_path / "tokenizer")
    keys = [
        f"data.tokenizer={folder}",
        "model.vocab_size=288",
        "train.seq_len=320",
        "generation.max_tokens=256",
    ]
    subprocess.run(
        command(*keys, "objective.environment=own.Echo", "objective.rewards=[own.letters]"), check=True
    )
    rows = [json.loads(line) for line in (tmp_path / "run/rollouts/step-1.jsonl").read_text().splitlines()]
    step = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    num_sampled = sum(logprob is not None for row in rows for logprob in row["logprobs"])
    assert step["counted_tokens"] == num_sampled < sum(len(row["completion_ids"]) for row in rows)
    assert step["turns"] > 1
    assert step["sampler_gap"] < 1e-4


def test_a_reward_that_fails_on_one_rank_ends_the_run_once(command):
    keys = ["objective.rewards=[own.fails]", "generation.max_tokens=4", "launch.max_restarts=3"]
    done = subprocess.run(command(*keys), capture_output=True, text=True)
    assert done.returncode == 1
    assert "p.jsonl:2: the reward own.fails raised ZeroDivisionError at " in done.stderr.splitlines()[-1]
    assert not any(word in done.stdout + done.stderr for word in ("Traceback", "Restarting"))


@pytest.mark.skipif(sys.platform != "linux", reason="Linux ends it.")
def test_a_reward_that_hangs_does_not_outlive_its_rank(tmp_path, command):
    keys = ["objective.rewards=[own.hangs]", "generation.max_tokens=4", "launch.nproc_per_node=1"]
    with subprocess.Popen(command(*keys, "launch.max_restarts=0")) as launcher:
        while not (tmp_path / "pids").exists():
            assert launcher.poll() is None
            time.sleep(0.1)
        worker, rank = (psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split())
        rank.kill()
    with suppress(psutil.NoSuchProcess):
        for _ in range(300):
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        worker.kill()
        pytest.fail("The reward's process lives on.")
