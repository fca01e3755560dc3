"""Which of the caller's settings for the hub, the trackers, buckets and NCCL a container gets."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

# Compose has no wildcard. These are named in every file, so that they may also be set after it is written.
USUAL = (
    *("HYPERLAUNCH_SECRET", "HYPERLAUNCH_CACHE_GIB"),
    *("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE"),
    *("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE"),
    *("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
    *("NCCL_DEBUG", "NCCL_IB_DISABLE", "NCCL_IB_GID_INDEX", "NCCL_IB_HCA", "NCCL_P2P_DISABLE"),
)
_PREFIXES = (
    "HF_",
    "HUGGING_FACE_",
    "HUGGINGFACE_",
    "TRANSFORMERS_",
    "WANDB_",
    "MLFLOW_",
    "NCCL_",
    "TORCH_NCCL_",
)
_OF_BUCKETS = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_")
_INTERFACES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
_MOUNTED = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_TOKEN_PATH",
    "NCCL_CONF_FILE",
    "NCCL_TOPO_FILE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
)


@dataclass(frozen=True)
class ServiceSettings:
    passed: list[str]
    """They take the values that they have when the container starts. So no secret stands in the file."""
    mounted: dict[str, Path]
    left_out: list[str]
    """They name other paths of this machine."""


def service_settings(host_network: bool, uses_bucket: bool) -> ServiceSettings:
    prefixes = _PREFIXES + _OF_BUCKETS * uses_bucket
    given = {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}
    paths = {name: Path(os.path.expanduser(given[name])).absolute() for name in _MOUNTED if given.get(name)}
    # Offline, a model can only come from the caller's own cache.
    offline = given.get("HF_HUB_OFFLINE") or given.get("TRANSFORMERS_OFFLINE", "")
    if "HF_HOME" not in paths and offline.upper() in ("1", "ON", "YES", "TRUE"):
        paths["HF_HOME"] = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    mounted = {name: path for name, path in paths.items() if os.path.exists(path)}
    others = [name for name in given if name not in (*mounted, *USUAL)]
    left_out = [name for name in others if name in paths or given[name].startswith("/")]
    passed = [*USUAL, *(_INTERFACES if host_network else ())]
    passed += [name for name in others if name not in left_out]
    return ServiceSettings(passed, mounted, left_out)


def mlflow_folders() -> list[Path]:
    """Those that a local store writes to. It keeps a database's artifacts in `./mlruns`."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    if uri.startswith("sqlite:///"):
        return [Path(os.path.abspath(uri.removeprefix("sqlite:///"))).parent, Path.cwd() / "mlruns"]
    folder = re.sub("^file:(//)?", "", uri)
    return [] if re.match(r"databricks\b|[\w+-]+:", folder) else [Path(os.path.abspath(folder))]
