"""The pod of one node: the launcher, and beside it the vLLM server if the run has one."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperlaunch.launch.cluster.endpoint import REQUEUE
from hyperlaunch.launch.cluster.server import ServerBeside
from hyperlaunch.launch.kubernetes.options import SHARED_MEMORY, Claim, Options, is_on
from hyperlaunch.launch.kubernetes.text import literal

TRAINER = "trainer"
GPU = "nvidia.com/gpu"
_GRACE_S = 300  # for one step and one save
_IMAGES_GROUP = 1000
# The server gets no other keys of the Secret but its own, and so none of a bucket's.
_WAY_TO_THE_HUB = ("HF_ENDPOINT", "HTTPS_PROXY", "NO_PROXY", "https_proxy", "no_proxy")


@dataclass(frozen=True)
class Pod:
    name: str
    """That of the Job, and of its ConfigMap and its Service."""
    options: Options
    image: str
    command: Sequence[str]
    device: str
    num_ranks: int
    needed_secrets: Sequence[str]
    """The keys of the Secret without which the pod must not start."""
    claims: Sequence[Claim]
    files: Mapping[Path, bytes]
    server: ServerBeside | None
    weights: Path
    """The folder through which the server gets its weights."""

    @property
    def file_keys(self) -> dict[Path, str]:
        """Each file's key in the ConfigMap."""
        names = (re.sub(r"[^\w.-]", "_", file.name, flags=re.ASCII)[:100] for file in self.files)
        return {file: f"f{at}-{name}" for at, (file, name) in enumerate(zip(self.files, names, strict=True))}

    def spec(self) -> dict[str, Any]:
        spec: dict[str, Any] = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": _GRACE_S,
            "shareProcessNamespace": True,  # As process 1, the launcher would miss an early SIGTERM.
            "enableServiceLinks": False,  # A Service called vllm would set VLLM_PORT.
            "automountServiceAccountToken": False,
            "securityContext": {"fsGroup": _IMAGES_GROUP, "fsGroupChangePolicy": "OnRootMismatch"},
        }
        if self.options.service_account:
            spec["serviceAccountName"] = self.options.service_account
        if self.device == "cuda" or self.server:
            spec["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
        volumes, mounts = self._storage()
        if self.server:
            spec["initContainers"] = [self._sidecar(self.server, mounts)]
        return spec | {"containers": [self._trainer(mounts)], "volumes": volumes}

    def _trainer(self, mounts: list[dict[str, Any]]) -> dict[str, Any]:
        memory_gib = self.num_ranks * (8 if self.device == "cuda" else 1)
        resources: dict[str, Any] = {"requests": {"cpu": str(self.num_ranks), "memory": f"{memory_gib}Gi"}}
        if self.device == "cuda":
            resources["limits"] = {GPU: str(self.num_ranks)}
        return {
            "name": TRAINER,
            "image": self.image,
            "workingDir": str(Path.cwd()),
            "command": list(map(literal, self.command)),
            "envFrom": [{"secretRef": {"name": self.options.secret, "optional": True}}],
            "env": [
                *_values({**callers_places(), REQUEUE: "1"}),
                *(self._from_secret(name, optional=False) for name in self.needed_secrets),
            ],
            "resources": resources,
            "volumeMounts": mounts,
        }

    def _sidecar(self, server: ServerBeside, mounts: list[dict[str, Any]]) -> dict[str, Any]:
        """It has no probe, since it may wait for the trainer's first weights."""
        return {
            "name": "vllm",
            "image": server.image,
            "restartPolicy": "Always",
            "command": list(map(literal, server.command)),
            "env": [
                *_values(server.environment),
                *(self._from_secret(name, optional=True) for name in (*server.secrets, *_WAY_TO_THE_HUB)),
            ],
            "resources": {"limits": {GPU: str(server.num_gpus)}},
            "volumeMounts": [mount for mount in mounts if mount["name"] not in ("home", "files")],
        }

    def _from_secret(self, name: str, optional: bool) -> dict[str, Any]:
        reference = {"name": self.options.secret, "key": name, "optional": optional}
        return {"name": name, "valueFrom": {"secretKeyRef": reference}}

    def _storage(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        volumes: dict[str, Any] = {"shm": {"emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}}}
        mounts: list[dict[str, Any]] = [{"name": "shm", "mountPath": str(SHARED_MEMORY)}]
        # The image's user could not enter the image's /root, nor write in a home that it lacks.
        scratch = {"home": Path(callers_places()["HOME"])}
        if self.server and not self.weights.is_relative_to(SHARED_MEMORY):
            scratch["weights"] = self.weights
        for name, path in scratch.items():
            if path != path.parent and not is_on(self.claims, path):
                volumes[name] = {"emptyDir": {}}
                mounts.append({"name": name, "mountPath": str(path)})
        claim_names = list(dict.fromkeys(claim.name for claim in self.claims))
        for claim in self.claims:
            name = f"claim{claim_names.index(claim.name)}"
            volumes[name] = {"persistentVolumeClaim": {"claimName": claim.name}}
            subfolder = {"subPath": claim.subfolder} if claim.subfolder else {}
            mounts.append({"name": name, "mountPath": str(claim.path), **subfolder})
        for file, key in self.file_keys.items():
            volumes["files"] = {"configMap": {"name": self.name}}
            mounts.append({"name": "files", "mountPath": str(file), "subPath": key, "readOnly": True})
        return [{"name": name, **source} for name, source in volumes.items()], mounts


def callers_places() -> dict[str, str]:
    """With these, `~` and the working folder mean in a recipe what they do here."""
    return {"HOME": os.path.expanduser("~"), "PWD": str(Path.cwd())}


def _values(variables: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": literal(value)} for name, value in variables.items()]
