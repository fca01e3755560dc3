"""The vLLM server that `compose` and `slurm` start."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hyperlaunch.config.compose import compose
from hyperlaunch.errors import InputError
from hyperlaunch.launch.cluster.compose import compose_file
from hyperlaunch.launch.cluster.server import server_beside, weights_folder
from hyperlaunch.launch.cluster.slurm import slurm_script

LOCAL, MODEL = "generation.server=http://localhost:8123", "model.pretrained=owner/model"
ODD = "--served-model-name=a 'b' $HOME $(touch x)"
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
if [[ $1 == bash ]]; then exec "$@"; fi
printf '%s\\n' "$@" >trainer.txt
until [[ -e served.json ]]; do sleep 0.05; done
"""
VLLM = """
import json, os, sys
json.dump([sys.argv[1:], dict(os.environ)], open("served.new", "w"))
os.rename("served.new", "served.json")
"""


def grpo(*overrides):
    keys = ["objective=grpo", "objective.rewards=[hyperlaunch.rewards.exact_match]", "run.dir=run"]
    keys += ["train.seq_len=512", "objective.prompts_per_step=8", LOCAL]
    keys = [f"{key}={value}" for key, value in dict(x.split("=", 1) for x in (*keys, *overrides)).items()]
    return compose(keys), keys


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "the-key")


def gpus_of(service):
    return service["deploy"]["resources"]["reservations"]["devices"][0]


def test_compose_gives_the_server_its_own_gpus_the_nodes_loopback_and_its_folder():
    run, keys = grpo(
        MODEL, "lora.rank=24", "launch.nproc_per_node=2", "launch.device=cuda", "generation.server_gpus=2"
    )
    text = compose_file(run, keys)
    node, server = yaml.safe_load(text)["services"].values()
    assert gpus_of(node)["count"] == 2 and gpus_of(server)["device_ids"] == ["2", "3"]
    assert server["network_mode"] == server["pid"] == "service:node0" and "ports" not in text
    assert server["entrypoint"][:3] == ["vllm", "serve", "owner/model"]
    flags = {"--host=127.0.0.1", "--port=8123", "--max-lora-rank=32", "--api-server-count=1"}
    assert flags <= set(server["entrypoint"])
    assert (
        "the-key" not in text and node["environment"]["VLLM_API_KEY"] is server["environment"]["VLLM_API_KEY"]
    )
    trained = compose(node["command"][2:])
    assert weights_folder(trained).is_relative_to("/cache") and trained.generation.server_wait_s == 1800
    assert "cache:/cache" in set(map(str, node["volumes"])) & set(map(str, server["volumes"]))


def test_each_host_has_a_server_and_the_ranks_fit_on_the_other_gpus():
    run, keys = grpo(MODEL, "hardware=h100", "launch.nnodes=2")
    services = yaml.safe_load(compose_file(run, keys))["services"]
    for index in (0, 1):
        node, server = services[f"node{index}"], services[f"server{index}"]
        num_ranks = gpus_of(node)["count"]
        assert num_ranks < 8 and gpus_of(server)["device_ids"] == [str(num_ranks)]
        assert f"launch.nproc_per_node={num_ranks}" in node["command"]
        assert server["network_mode"] == "host" and "--host=127.0.0.1" in server["entrypoint"]


@pytest.mark.parametrize("override", ["generation.server=http://gpu7:8000", "generation.server_gpus=0"])
def test_a_server_of_the_users_own_is_not_started(override):
    run, keys = grpo(MODEL, override)
    assert list(yaml.safe_load(compose_file(run, keys))["services"]) == ["node0"]
    assert "vllm" not in slurm_script(run, keys)


def test_compose_reaches_a_server_on_its_host_and_may_write_its_folder(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("weights"))
    text = compose_file(*grpo(MODEL, "generation.server_gpus=0", f"generation.server_dir={folder}"))
    node = yaml.safe_load(text)["services"]["node0"]
    assert node["network_mode"] == "host"
    assert {"type": "bind", "source": folder, "target": folder, "read_only": False} in node["volumes"]


@pytest.mark.parametrize("override", ["generation.server_dir=/dev/shm", "data.path=/dev/shm/*.jsonl"])
def test_compose_leaves_shared_memory_writable(override):
    for service in yaml.safe_load(compose_file(*grpo(MODEL, override)))["services"].values():
        (bind,) = (each for each in service["volumes"][:-1] if each["target"] == "/dev/shm")
        assert not bind["read_only"]


def test_slurm_starts_the_server_on_the_last_gpus_and_ends_it(tmp_path):
    run, keys = grpo(
        MODEL,
        "launch.nproc_per_node=2",
        "generation.server_gpus=2",
        f"generation.server_args={json.dumps([ODD])}",
    )
    Path("job.sh").write_text(script := slurm_script(run, keys))
    assert "#SBATCH --gpus-per-node=4\n" in script and "the-key" not in script
    for name, text in (("srun", SRUN), ("vllm", f"#!{sys.executable}{VLLM}")):
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "1,3,5,7"}
    subprocess.run(["bash", "job.sh"], env=environment, check=True, timeout=120, stdout=subprocess.DEVNULL)
    words, variables = json.loads(Path("served.json").read_text())
    assert ["vllm", *words] == server_beside(run).command and words[-1] == ODD and not Path("x").exists()
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["VLLM_SERVER_DEV_MODE"]) == ("5,7", "1")
    assert "launch.nproc_per_node=2" in Path("trainer.txt").read_text().split("\n")
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", "job.sh"], check=True)


def test_a_model_of_its_own_shape_is_served_from_the_runs_first_weights():
    run, _ = grpo("+recipe=tiny")
    command, latest = server_beside(run).command, weights_folder(run) / "latest"
    assert command[3:8] == [f"{latest}/config.json", "vllm", "serve", str(latest), "--skip-tokenizer-init"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generation.server=https://localhost:8000", "no address for a server beside"),
        ("generation.server=http://localhost", "no address for a server beside"),
        ("run.dir=s3://bucket/run", "generation.server_dir"),
        ("generation.server_args=['--header=${oc.env:VLLM_API_KEY}']", "server_args reads VLLM_API_KEY"),
        ("generation.server_gpus=8", "leaves none of a node's 8 GPUs"),
    ],
)
def test_what_cannot_start_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        slurm_script(*grpo(MODEL, override))
