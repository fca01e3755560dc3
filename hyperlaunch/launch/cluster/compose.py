"""A Docker compose file with one service for each node.

The containers see the user's files under the paths that they have outside, so the command needs no change.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from hyperlaunch.config.compose import environment_variables
from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.overrides import split_override
from hyperlaunch.config.places import SUFFIXES, absolute, shipped
from hyperlaunch.config.schema.checks import usable_node_counts
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.launch import DEFAULT_PORT, LaunchConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.table import run_to_tree
from hyperlaunch.launch.cluster.restart_command import run_name, train_arguments
from hyperlaunch.launch.cluster.server import API_KEY, ServerBeside, ranks_beside_server, server_beside
from hyperlaunch.launch.cluster.service_settings import mlflow_folders, service_settings
from hyperlaunch.launch.machine import SHARED_MEMORY, count_cores, count_gpus, has_gpu_driver
from hyperlaunch.machine.urls import is_url
from hyperlaunch.version import __version__

_HEADER = """\
# For {kind}; launch.device={other} gives the other kind. Build the image in a checkout of hyperlaunch:
#   docker build -f docker/Dockerfile --target {device} -t {image} .
# {usage}
"""
_ONE_HOST = "Start or resume with `docker compose up`. `docker compose stop` saves first."
_MANY_HOSTS = (
    "Run one service on each host: `docker compose up node0`, and so on. Every host must see the folders\n"
    "# below, with the run folder shared. The endpoint must be the address of one host."
)
_SERVERS = "# Each nodeN has its vLLM server in serverN, which must start with it, and ends with it.\n"
_NO_SERVER = "# This starts no vLLM server. With generation.server=http://localhost:8000 it starts one.\n"
_SERVER_DIR = "/cache/server"


class _Dumper(yaml.SafeDumper):
    def generate_anchor(self, node: yaml.Node) -> str:
        return "node"  # The service is the only value that stands more than once.


def compose_file(run: Run, overrides: Sequence[str]) -> str:
    launch, device = run.launch, _device(run.launch, run.hardware)
    server = server_beside(run, _SERVER_DIR)
    settled: dict[str, object] = {"launch.device": device, **(server.settled if server else {})}
    if server and device == "cuda" and launch.nproc_per_node is None:
        num_gpus = run.hardware.devices_per_node if run.hardware else count_gpus() or 8
        launch = replace(launch, nproc_per_node=ranks_beside_server(run, num_gpus))
        settled["launch.nproc_per_node"] = launch.nproc_per_node
    counts = usable_node_counts(run, launch.nproc_per_node) if launch.nproc_per_node else launch.node_counts
    calls_host = bool(run.generation.server) and run.generation.address.is_on_each_node and not server
    needs_own_host = device == "cuda" or calls_host
    many_hosts = launch.rdzv_endpoint is not None or (needs_own_host and launch.node_counts[-1] > 1)
    command = [_literal(word) for word in train_arguments(run.run.dir, overrides, settled)]
    if launch.node_counts[-1] > 1 and launch.rdzv_endpoint is None:
        command.append(f"launch.rdzv_endpoint=${{HYPERLAUNCH_ENDPOINT:-node0:{DEFAULT_PORT}}}")
    # null passes the caller's value on. With the caller's home, `~` in a path means what it does outside.
    places = (run.run.dir, run.checkpoint.init_from or "", *run.data.path, *run.data.eval_path)
    settings = service_settings(host_network=many_hosts, uses_bucket=any(map(is_url, places)))
    environment: dict[str, str | None] = dict.fromkeys([*settings.passed, *environment_variables(overrides)])
    environment |= {API_KEY: None} if run.generation.server else {}
    environment["HOME"] = _literal(os.path.expanduser("~"))
    environment |= {name: _literal(str(path)) for name, path in settings.mounted.items()}
    if counts[-1] > 1 and not many_hosts:  # Each node would take every core.
        num_ranks = counts[-1] * (launch.nproc_per_node or 1)
        environment["OMP_NUM_THREADS"] = str(max(1, count_cores() // num_ranks))
    image = f"hyperlaunch:{__version__}-{device}"
    node: dict[str, Any] = {
        "image": image,
        "pull_policy": "never",
        "init": True,
        "user": f"{os.getuid()}:{os.getgid()}",
        "working_dir": _literal(str(Path.cwd())),
        "command": ["hyperlaunch", *command],
        "environment": environment,
        "volumes": [*_mounts(run, overrides, settings.mounted.values()), "cache:/cache"],
        "shm_size": "16gb",
        "stop_grace_period": "5m",
    }
    if device == "cuda":
        node["deploy"] = _with_gpus(count=launch.nproc_per_node or "all")  # They are the first ones.
        node["ulimits"] = {"memlock": -1}
    if many_hosts or calls_host or (device == "cuda" and "NCCL_SOCKET_IFNAME" in os.environ):
        node["network_mode"] = "host"
    services = {f"node{index}": node for index in range(counts[-1])}
    if server:
        num_taken = (launch.nproc_per_node or 0) if device == "cuda" else 0
        for index in range(counts[-1]):
            first_gpu = num_taken + (0 if many_hosts else index * server.num_gpus)
            services[f"server{index}"] = _server_service(server, node, f"service:node{index}", first_gpu)
    header = _HEADER.format(
        kind="GPUs" if device == "cuda" else "CPUs",
        other="cpu" if device == "cuda" else "cuda",
        device=device,
        image=image,
        usage=_MANY_HOSTS if many_hosts else _ONE_HOST,
    )
    if run.generation.server:
        header += _SERVERS if server else _NO_SERVER
    if settings.left_out:
        header += f"# Not passed on, as the containers lack their paths: {', '.join(settings.left_out)}.\n"
    # One for each user, who could not write into the folders that another has made.
    cache = {"name": f"hyperlaunch-cache-{os.getuid()}"}
    file = {"name": run_name(run.run.dir), "services": services, "volumes": {"cache": cache}}
    return header + yaml.dump(file, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _server_service(server: ServerBeside, node: dict[str, Any], name: str, first_gpu: int) -> dict[str, Any]:
    """It shares the node's loopback, and its processes, which all end when the node's first one does."""
    of_hub = {key: value for key, value in node["environment"].items() if key.startswith("HF_")}
    *binds, cache = node["volumes"]
    written = (*of_hub.values(), str(SHARED_MEMORY))
    binds = [bind | {"read_only": bind["read_only"] or bind["target"] not in written} for bind in binds]
    # Its image has neither this user nor a home for one.
    environment = {"USER": "vllm", "HOME": "/cache/vllm", "HF_HOME": "/cache/huggingface"}
    return {
        "image": server.image,
        "user": node["user"],
        "entrypoint": [_literal(word) for word in server.command],
        "environment": environment | of_hub | dict.fromkeys(server.secrets) | server.environment,
        "volumes": [*binds, cache],
        "network_mode": node.get("network_mode", name),
        "pid": name,
        "restart": "unless-stopped",
        "shm_size": "16gb",
        "deploy": _with_gpus(device_ids=[str(first_gpu + count) for count in range(server.num_gpus)]),
    }


def _with_gpus(**which: Any) -> dict[str, Any]:
    gpus = {"driver": "nvidia", **which, "capabilities": ["gpu"]}
    return {"resources": {"reservations": {"devices": [gpus]}}}


def _device(launch: LaunchConfig, hardware: Hardware | None) -> str:
    if launch.device != "auto":
        return launch.device
    if hardware:
        return hardware.device
    return "cuda" if has_gpu_driver() or launch.nproc_per_node is None else "cpu"


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _mounts(run: Run, overrides: Sequence[str], of_settings: Collection[Path]) -> list[dict[str, Any]]:
    """The run folder, MLflow's store and the hub's cache to write, and all other paths to read."""
    keys = {name: value for name, value in written_tree(run, paths_too=False).items() if name != "vars"}
    # Text from the environment may be a secret that only looks like a path.
    existing = [path for path in _paths_in(run_to_tree(run) | {"run": None}) if os.path.exists(path)]
    plain = [keys | {"run": None}, existing, run.search_path]
    typed = (split_override(override)[1].strip("'\"") for override in overrides)
    named = {*_paths_in(plain), *(absolute(t, Path.cwd()) for t in typed if t.lower().endswith(SUFFIXES))}
    inputs = {Path.cwd(), *of_settings, *(_existing_part(Path(path)) for path in named)} - {
        shipped("recipes")
    }
    inputs = {path for given in inputs for path in (given, given.resolve()) if path != path.parent}
    written = (run.run.dir, run.generation.server_dir)
    outputs = [_existing_part(Path(folder)) for folder in written if folder and not is_url(folder)]
    outputs += map(_existing_part, mlflow_folders()) if run.log.mlflow_experiment else []
    mounts = dict.fromkeys(outputs, False) | {path: False for path in of_settings if path.is_dir()}
    for path in sorted(inputs):
        if not any(path.is_relative_to(mounted) for mounted in mounts):
            mounts[path] = path != SHARED_MEMORY  # Processes talk through it.
    return [
        {"type": "bind", "source": _literal(str(path)), "target": _literal(str(path)), "read_only": read_only}
        for path, read_only in sorted(mounts.items())
    ]


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith("/"):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)


def _existing_part(path: Path) -> Path:
    """For a glob or a folder yet to be made, the folder above. Never one that holds the image's own files."""
    found = next(part for part in (path, *path.parents) if os.path.exists(part))
    return path if str(found) in ("/", "/usr", "/usr/local", "/etc", "/var") else found
