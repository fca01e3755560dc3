"""Refuse to train alone where a scheduler has started several copies of the command.

Each copy would train on all the data by itself, and look like a healthy run.
"""

import os
import re

from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.errors import InputError

# Variables that count the copies (torchrun, Slurm, MPI, SkyPilot, SageMaker, AWS Batch), or number this one.
_COPY_COUNTS = (
    *("PET_NNODES", "NNODES", "GROUP_WORLD_SIZE", "SLURM_NNODES", "SLURM_STEP_NUM_TASKS"),
    *("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
    *("SKYPILOT_NUM_NODES", "SM_HOST_COUNT", "AWS_BATCH_JOB_NUM_NODES"),
)
_COPY_NUMBERS = ("PET_NODE_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "PMIX_RANK")
# These count nodes on some platforms, and GPUs on others.
_RANK_COUNTS, _RANK_NUMBERS = ("WORLD_SIZE",), ("RANK",)


def refuse_uncounted_nodes(launch: LaunchConfig) -> None:
    if names := _variables_that_count_more_than(launch.node_counts[-1]):
        raise InputError(
            f"With {_with_values(names)}, this is one of more copies of the command than launch.nnodes="
            f"{launch.nnodes} allows, and they would not train together. Start one copy on each node, and "
            "give each launch.nnodes=NODES launch.rdzv_endpoint=FIRST_NODE. If this is a run of its own, "
            f"unset {' and '.join(names)}."
        )


def refuse_lone_torchrun(launch: LaunchConfig) -> None:
    """For a rank of a torchrun, whose own variables count its ranks."""
    own = ("PET_", "GROUP_", *_RANK_COUNTS, *_RANK_NUMBERS)
    names = [name for name in _variables_that_count_more_than(1) if not name.startswith(own)]
    if names and launch.node_counts[-1] == 1 and _number("PET_NNODES") <= 1:
        raise InputError(
            f"With {_with_values(names)}, this is one of several copies of the command, and its torchrun has "
            "one node, so they would not train together. Give each torchrun --nnodes and the same "
            f"--rdzv-endpoint. If this is a run of its own, unset {' and '.join(names)}."
        )


def refuse_lone_process() -> None:
    """For a process that has no process group, and whose environment describes none."""
    if _number("WORLD_SIZE") == 0 and (names := _variables_that_count_more_than(1)):
        raise InputError(
            f"With {_with_values(names)}, this is one of several processes, and each would train alone. "
            "Start the program with torchrun. If this is a run of its own, set WORLD_SIZE=1."
        )


def _variables_that_count_more_than(most: int) -> list[str]:
    # Kubeflow's WORLD_SIZE counts the ranks, also those of a job with one node.
    counts = _COPY_COUNTS + _RANK_COUNTS if most == 1 and _number("PET_NNODES") != 1 else _COPY_COUNTS
    numbers = _COPY_NUMBERS + _RANK_NUMBERS if most == 1 else _COPY_NUMBERS
    too_many = [name for name in counts if _number(name) > most]
    return too_many + [name for name in numbers if _number(name) >= most]


def _number(variable: str) -> int:
    """Of a range such as 1:4 the upper end, and 0 if the variable holds no number."""
    match = re.fullmatch(r"(?:\d+:)?(\d{1,9})", os.environ.get(variable, "").strip())
    return int(match[1]) if match else 0


def _with_values(names: list[str]) -> str:
    return " ".join(f"{name}={os.environ[name].strip()}" for name in names)
