"""The objects that run a recipe, all of Kubernetes' own kinds.

ConfigMap   the user's recipe, code and small files
Service     with several nodes: it gives the first pod the name at which all meet
Job         one pod for each node. Each runs the launcher, which starts that node's ranks.
"""

import base64
import hashlib
import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hyperlaunch.config.compose import environment_variables
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.checks import usable_node_counts
from hyperlaunch.config.schema.launch import DEFAULT_PORT
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.values import shown
from hyperlaunch.data.load import check_sources
from hyperlaunch.errors import InputError
from hyperlaunch.launch.cluster import secret
from hyperlaunch.launch.cluster.restart_command import run_name, train_arguments
from hyperlaunch.launch.cluster.server import has_published_shape, server_beside
from hyperlaunch.launch.kubernetes.options import DEFAULT_CLAIM, Claim, Options, is_on
from hyperlaunch.launch.kubernetes.own_files import own_files
from hyperlaunch.launch.kubernetes.pod import TRAINER, Pod, callers_places
from hyperlaunch.launch.kubernetes.text import dump
from hyperlaunch.launch.machine import ranks_elsewhere
from hyperlaunch.launch.notices import say
from hyperlaunch.machine.urls import is_url
from hyperlaunch.version import __version__

_WEIGHTS = "/weights"


def manifest(run: Run, overrides: Sequence[str], options: Options) -> str:
    if run.dir_is_generated and options.claims:
        run = Job(run).in_folder(options.claims[0].path / "runs" / Path(run.run.dir).name).recipe
    name, (device, num_ranks) = _name(run.run.dir), ranks_elsewhere(run)
    if device == "cuda" and run.launch.nproc_per_node is None:
        num_ranks = _usable_gpus(run, num_ranks)
    num_nodes = usable_node_counts(run, num_ranks)[-1]
    claims = _with_run_dir(options.claims, run.run.dir, name)
    own = own_files(run, overrides, claims)
    files = own.carried
    if all(Path(path) in files for path in (*run.data.path, *run.data.eval_path)):
        check_sources(run.data)

    settled: dict[str, object] = {"launch.device": device, "launch.nproc_per_node": num_ranks}
    has_endpoint = run.launch.node_counts[-1] > 1 and run.launch.rdzv_endpoint is None
    if has_endpoint:
        settled["launch.rdzv_endpoint"] = f"{name}-0.{name}:{DEFAULT_PORT}"
    server = server_beside(run, _WEIGHTS)
    _check_servers_folders(run, claims, is_beside=server is not None)
    pod = Pod(
        name=name,
        options=options,
        image=options.image or f"hyperlaunch:{__version__}-{device}",
        command=[
            "hyperlaunch",
            *train_arguments(run.run.dir, overrides, settled | (server.settled if server else {})),
        ],
        device=device,
        num_ranks=num_ranks,
        needed_secrets=_needed_secrets(run, overrides, claims),
        claims=claims,
        files=files,
        server=server,
        weights=Path(run.generation.server_dir or _WEIGHTS),
    )
    objects = [_config_map(pod)] if files else []
    objects += [_service(name)] if run.launch.node_counts[-1] > 1 else []
    text = dump([*objects, _job(pod, run, num_nodes)])
    needs = [
        f"The manifest does not hold {given!a}. Unless your image has it, put it on a volume and add "
        "--volume CLAIM:PATH."
        for given in own.left_out
    ]
    for line in needs:
        say(line)
    return _header(pod, num_nodes, needs) + text


def _name(run_dir: str) -> str:
    """A host's name of 63 characters must hold it and an index. Each run.dir has its own."""
    words = run_name(run_dir)
    words = words if words[0].isalpha() else f"run-{words}"
    return f"{words[:40].rstrip('-')}-{hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:6]}"


def _usable_gpus(run: Run, on_a_node: int) -> int:
    """A pod need not take a whole node, if the layout or the batch cannot use one."""
    for count in range(on_a_node, 0, -1):
        with suppress(InputError):
            usable_node_counts(run, count)
            return count
    return on_a_node


def _with_run_dir(claims: Sequence[Claim], run_dir: str, name: str) -> Sequence[Claim]:
    """The run must outlive its pods."""
    if is_url(run_dir) or is_on(claims, Path(run_dir)):
        return claims
    if not claims:
        return [Claim(DEFAULT_CLAIM, Path(run_dir), subfolder=name)]
    raise InputError(
        f"run.dir={shown(run_dir)} lies on no --volume, and would be lost with its pod. Use a folder in "
        f"{shown(str(claims[0].path))}, or a URL such as s3://BUCKET/run."
    )


def _check_servers_folders(run: Run, claims: Sequence[Claim], is_beside: bool) -> None:
    """The server has another image, or even another pod. Else the GPUs would wait for it until a deadline."""
    config = run.generation
    if is_beside and has_published_shape(run):
        key, folder = "model.pretrained", run.model.pretrained
    elif config.server is not None and not config.address.is_on_each_node:
        key, folder = "generation.server_dir", config.server_dir
    else:
        return
    if folder and os.path.isabs(folder) and not is_on(claims, Path(folder)):
        raise InputError(
            f"{key}={shown(folder)} lies on no --volume, so the vLLM server cannot read it. Put it on a "
            "volume, and add --volume CLAIM:PATH."
        )


def _needed_secrets(run: Run, overrides: Sequence[str], claims: Sequence[Claim]) -> list[str]:
    """A variable that is not set here has a default in the recipe."""
    names = [name for name in environment_variables(overrides) if name in os.environ]
    names = [name for name in names if name not in (*callers_places(), "PATH")]
    if odd := next((name for name in names if not re.fullmatch(r"[\w.-]+", name, re.ASCII)), None):
        raise InputError(f"A Secret cannot hold the variable {shown(odd)}. Use letters, digits and _.")
    if run.launch.node_counts[-1] > 1 and is_url(run.run.dir):
        names.append(secret.VARIABLE)
    if run.log.mlflow_experiment and not is_on(claims, Path.cwd()):
        names.append("MLFLOW_TRACKING_URI")  # Its default store would go with the pod.
    return list(dict.fromkeys(names))


def _metadata(name: str) -> dict[str, Any]:
    return {"name": name, "labels": _labels(name)}


def _labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "hyperlaunch", "app.kubernetes.io/instance": name}


def _config_map(pod: Pod) -> dict[str, Any]:
    config_map: dict[str, Any] = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _metadata(pod.name)}
    for file, key in pod.file_keys.items():
        try:
            config_map.setdefault("data", {})[key] = pod.files[file].decode()
        except UnicodeError:
            config_map.setdefault("binaryData", {})[key] = base64.b64encode(pod.files[file]).decode()
    return config_map


def _service(name: str) -> dict[str, Any]:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _labels(name),
        "ports": [{"name": "rendezvous", "port": DEFAULT_PORT}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(name), "spec": spec}


def _job(pod: Pod, run: Run, num_nodes: int) -> dict[str, Any]:
    def on_exit(*statuses: int) -> dict[str, Any]:
        return {"onExitCodes": {"containerName": TRAINER, "operator": "In", "values": list(statuses)}}

    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        # When one pod is pre-empted, the others save and exit too, and then wait for its replacement.
        {"action": "Ignore", **on_exit(os.EX_TEMPFAIL, 128 + signal.SIGTERM)},
        {"action": "FailJob", **on_exit(InputError.exit_status)},
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": num_nodes,
        "parallelism": num_nodes,
        "backoffLimit": run.launch.max_restarts * num_nodes,  # A failure ends every pod, and each counts.
        "podReplacementPolicy": "Failed",  # not while the old pod still saves
        "podFailurePolicy": {"rules": rules},
        # A pod that comes after the run has ended would wait for the others.
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "template": {
            "metadata": {"labels": _labels(pod.name)},
            "spec": {"subdomain": pod.name, **pod.spec()},
        },
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": _metadata(pod.name), "spec": spec}


def _header(pod: Pod, num_nodes: int, needs: Sequence[str]) -> str:
    """Only names that have been checked or escaped stand in it, since a comment cannot hold every text."""
    needed = f" It must have {', '.join(pod.needed_secrets)}." if pod.needed_secrets else ""
    lines = [
        f"For launch.nnodes={num_nodes}, launch.nproc_per_node={pod.num_ranks}, launch.device={pod.device}.",
        "Start with `kubectl apply -f FILE`, on Kubernetes 1.31 or later. The first pod shows the progress:",
        f"  kubectl logs -f -c {TRAINER} -l job-name={pod.name},batch.kubernetes.io/job-completion-index=0",
        "`kubectl delete -f FILE` saves and stops, and another apply resumes.",
        f"Each key of the Secret {pod.options.secret} becomes a variable, such as HF_TOKEN.{needed}",
    ]
    if names := ", ".join(dict.fromkeys(claim.name for claim in pod.claims)):
        shared = ", with the mode ReadWriteMany" * (num_nodes > 1)
        lines.append(f"These PersistentVolumeClaims must exist{shared}: {names}.")
    if pod.options.image is None:
        lines.append("Build the image in a checkout of hyperlaunch, push it, and name it with --image:")
        lines.append(f"  docker build -f docker/Dockerfile --target {pod.device} -t {pod.image} .")
    return "".join(f"# {line}\n" for line in (*lines, *needs))
