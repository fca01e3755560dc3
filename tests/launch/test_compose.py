"""Compose files, as docker-compose reads them. With no Docker daemon, their services run in namespaces."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from hyperlaunch import __version__
from hyperlaunch.config.compose import compose
from hyperlaunch.launch.cluster.compose import compose_file
from hyperlaunch.launch.cluster.service_settings import USUAL
from tests.launch.launchers import ROOT, SMALL_TRAINING, Launcher, losses
from tests.launch.namespaces import linked_hosts, why_unavailable

ODD = "a b=c,[é]: #1 $HOME 'q'"


@pytest.fixture(autouse=True)
def without_this_machines_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "WANDB_", "NCCL_", "TORCH_NCCL_"))]:
        monkeypatch.delenv(name)


def services_of(file, **variables):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed")
    command = ["docker-compose", "-f", file, "config", "--format", "json"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    services = json.loads(done.stdout.replace("$$", "$"))["services"]  # Its output is a compose file again.
    for service in services.values():
        assert int(service["shm_size"]) >= 2**30 and service["stop_grace_period"] and service["init"]
    return services


def generated(folder, *overrides):
    (folder / "compose.yaml").write_text(compose_file(compose(overrides), overrides))
    return services_of(folder / "compose.yaml")


def run_of(service):
    assert service["command"][:2] == ["hyperlaunch", "train"]
    return compose(service["command"][2:])


def as_container(service, volumes, hosts_file, root):
    """A command that runs the service on this machine's files, with its own mounts and /etc/hosts."""
    root.mkdir()
    steps = [["mount", "-t", "tmpfs", "root", root]]
    for entry in Path("/").iterdir():
        inside = root / entry.name
        if entry.is_symlink():
            steps.append(["ln", "-s", entry.readlink(), inside])
        elif entry.is_dir():
            steps += [["mkdir", inside], ["mount", "--rbind", entry, inside]]
    steps.append(["mount", "--bind", hosts_file, root / "etc/hosts"])
    for volume in service["volumes"]:
        source, target = volumes / volume["source"], f"{root}{volume['target']}"
        source.exists() or source.mkdir(parents=True)
        steps += [["mkdir", "-p", target]] * source.is_dir()
        steps.append(["mount", "--bind", *["-r"] * volume.get("read_only", False), source, target])
    variables = [f"{name}={value}" for name, value in service["environment"].items() if value is not None]
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    inside = ["env", "-C", service.get("working_dir", "/"), path, *variables, *service["command"]]
    steps.append(["exec", "chroot", root, *inside])
    return ["unshare", "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]


def run_in_namespaces(services, folder, node0_on_itself=None):
    if reason := why_unavailable():
        pytest.skip(reason)
    with linked_hosts() as hosts, ExitStack() as stack:
        nodes = []
        for host, (name, service) in zip(hosts, services.items(), strict=True):
            address = (name == "node0" and node0_on_itself) or hosts[0].address
            hosts_file = folder / f"{name}.hosts"
            hosts_file.write_text(f"{address} node0\n{Path('/etc/hosts').read_text()}")
            command = as_container(service, folder / "volumes", hosts_file, folder / name)
            nodes.append(stack.enter_context(Launcher(host.wrap(command))))
        assert [node.wait() for node in nodes] == [0, 0]


@pytest.mark.ranks
def test_the_cpu_file_trains_on_two_nodes(tmp_path):
    overrides = " ".join([*SMALL_TRAINING[1:], "train.steps=3"])
    run_in_namespaces(services_of(ROOT / "docker/compose.cpu.yaml", OVERRIDES=overrides), tmp_path)
    assert [step for step, _ in losses(tmp_path / "volumes/runs/tiny")] == [1, 2, 3]


@pytest.mark.ranks
@pytest.mark.slow
def test_a_generated_file_trains_with_odd_paths_and_a_name_that_resolves_to_loopback(tmp_path, monkeypatch):
    work, text = tmp_path / ODD, tmp_path / f"data {ODD}.txt"
    (work / "runs").mkdir(parents=True)
    text.write_text("Some text to train on. " * 100)
    monkeypatch.chdir(work)
    keys = ("launch.nnodes=2", "launch.nproc_per_node=1", "train.steps=3", f"data.path={text}")
    run_in_namespaces(generated(tmp_path, *SMALL_TRAINING, *keys), tmp_path, node0_on_itself="127.0.1.1")
    (folder,) = (work / "runs").iterdir()
    assert [step for step, _ in losses(folder)] == [1, 2, 3]


def test_it_mounts_the_inputs_to_read_and_the_run_folder_to_write(tmp_path, monkeypatch):
    for name in ("work", "recipes", "text", "out"):
        (tmp_path / name / ODD).mkdir(parents=True)
    recipe = tmp_path / "recipes" / ODD / "mine.yaml"
    recipe.write_text("defaults: [tiny]\n")
    monkeypatch.chdir(tmp_path / "work" / ODD)
    overrides = [
        f"+recipe={recipe}",
        f"data.path={tmp_path}/text/{ODD}/*.txt",
        f"run.dir={tmp_path}/out/{ODD}/new",
    ]
    (service,) = generated(tmp_path, *overrides, "launch.device=cpu").values()
    binds = [volume for volume in service["volumes"] if volume["type"] == "bind"]
    assert all(bind["source"] == bind["target"] for bind in binds)
    assert {bind["source"]: bind.get("read_only", False) for bind in binds} == {
        f"{tmp_path}/{name}/{ODD}": name != "out" for name in ("work", "recipes", "text", "out")
    }
    assert service["working_dir"] == str(Path.cwd())
    assert run_of(service) == compose([*overrides, "launch.device=cpu"])


def test_a_container_reads_the_home_and_the_variables_that_the_recipe_names(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my.yaml").write_text("data.path: ${oc.env:CORPUS,other}/a.txt\ndata.eval_path: ~/b.txt\n")
    overrides = ["+recipe=~/my.yaml", "run.seed=${oc.env:SEED,1}"]
    environment = yaml.safe_load(compose_file(compose(overrides), overrides))["services"]["node0"][
        "environment"
    ]
    assert environment == dict.fromkeys([*USUAL, "CORPUS", "SEED"]) | {"HOME": str(tmp_path)}


def test_the_settings_of_outside_services_reach_the_containers_and_not_the_file(tmp_path, monkeypatch):
    early = {"WANDB_API_KEY": "secret", "WANDB_TAGS": "a,b", "NCCL_ALGO": "Ring", "HF_HUB_DISABLE_XET": "1"}
    late = {"WANDB_MODE": "offline", "WANDB_BASE_URL": "http://localhost", "HF_HUB_OFFLINE": "1"}
    for name, value in early.items():
        monkeypatch.setenv(name, value)
    generated(tmp_path, "+recipe=tiny", "launch.device=cuda")
    assert "secret" not in (tmp_path / "compose.yaml").read_text()
    for file, expected in (
        (tmp_path / "compose.yaml", early | late),
        (ROOT / "docker/compose.cpu.yaml", late),
        (ROOT / "docker/compose.gpu.yaml", late | dict.fromkeys(USUAL, "1")),
    ):
        for service in services_of(file, **expected).values():
            assert expected.items() <= service["environment"].items()


@pytest.mark.parametrize("variable", ["HF_HOME", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_a_setting_that_names_a_path_is_mounted_or_reported(tmp_path, monkeypatch, variable):
    cache, topology = tmp_path / ".cache/huggingface", tmp_path / "topology.xml"
    for folder in (cache, tmp_path / "work"):
        folder.mkdir(parents=True)
    topology.touch()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    variables = {"HOME": tmp_path, "NCCL_TOPO_FILE": topology, "NCCL_ROOT": "/usr"}
    for name, value in (variables | {variable: cache if variable == "HF_HOME" else 1}).items():
        monkeypatch.setenv(name, str(value))
    text = compose_file(compose([]), [])
    file = yaml.safe_load(text)
    environment, volumes = (file["services"]["node0"][part] for part in ("environment", "volumes"))
    assert (environment["HF_HOME"], environment["NCCL_TOPO_FILE"]) == (str(cache), str(topology))
    read_only = {volume["source"]: volume["read_only"] for volume in volumes[:-1]}
    assert read_only == {str(cache): False, str(topology): True, str(Path.cwd()): False}
    assert "NCCL_ROOT" not in environment and "lack their paths: NCCL_ROOT." in text
    assert file["volumes"]["cache"]["name"].endswith(f"-{os.getuid()}")


def test_gpu_nodes_get_their_devices_and_the_hosts_network(tmp_path):
    shipped = services_of(ROOT / "docker/compose.gpu.yaml", NNODES="8", ENDPOINT="node0")
    written = generated(tmp_path, "+recipe=llama70b")
    assert list(written) == [f"node{index}" for index in range(8)]
    for service in (*shipped.values(), written["node7"]):
        launch = run_of(service).launch
        assert (launch.device, launch.nnodes, launch.endpoint) == ("cuda", "8", ("node0", 29400))
        assert service["network_mode"] == "host"
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    (alone,) = services_of(ROOT / "docker/compose.gpu.yaml").values()
    assert run_of(alone).launch.rdzv_endpoint is None


def test_the_image_is_given_all_that_the_wheel_holds():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    let_in = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert {*wheel["packages"], *wheel["force-include"]} <= let_in


def test_the_dockerfile_builds_the_images_that_generated_files_name_and_not_as_root():
    text = (ROOT / "docker/Dockerfile").read_text()
    for device in ("cpu", "cuda"):
        assert f"--target {device} -t hyperlaunch:{__version__}-{device}" in text
        stage = text.partition(f" AS {device}\n")[2].partition("\nFROM")[0]
        assert "USER trainer" in stage


@pytest.mark.parametrize(
    ("uri", "folders"),
    [
        ("", {"project"}),
        ("sqlite:///{}/store/mlflow.db", {"store", "project"}),
        ("file://{}/store", {"store"}),
        ("{}/store", {"store"}),
        ("http://127.0.0.1:5000", set()),
    ],
)
def test_a_local_store_of_mlflow_can_be_written(tmp_path, monkeypatch, uri, folders):
    for name in ("project", "store", "runs"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(tmp_path))
    keys = ["+recipe=tiny", f"run.dir={tmp_path}/runs/a", "log.mlflow_experiment=a"]
    text = compose_file(compose(keys), keys)
    binds = yaml.safe_load(text)["services"]["node0"]["volumes"][:-1]
    written = {bind["target"] for bind in binds if not bind["read_only"]}
    assert {name for name in ("project", "store") if str(tmp_path / name) in written} == folders
    assert text.count("MLFLOW_TRACKING_URI") == 1
