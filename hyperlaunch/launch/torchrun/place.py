"""What torchrun's variables say about this process."""

import os
from dataclasses import dataclass

from hyperlaunch.errors import InputError

_VARIABLES = {
    "rank": "RANK",
    "size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_size": "LOCAL_WORLD_SIZE",
    "node": "GROUP_RANK",
    "num_nodes": "GROUP_WORLD_SIZE",
    "num_restarts": "TORCHELASTIC_RESTART_COUNT",
    "max_restarts": "TORCHELASTIC_MAX_RESTARTS",
}
_RUN_ID = "TORCHELASTIC_RUN_ID"
_STORE = ("MASTER_ADDR", "MASTER_PORT")
_RANKS_PID = "HYPERLAUNCH_RANK_PID"


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    local_size: int
    node: int
    num_nodes: int
    num_restarts: int
    max_restarts: int

    @classmethod
    def from_environment(cls) -> "Place":
        missing = [name for name in _VARIABLES.values() if not os.environ.get(name, "").isdecimal()]
        if missing := missing + [name for name in _STORE if not os.environ.get(name)]:
            raise InputError(
                f"{_RUN_ID} is set as under torchrun, but {missing[0]} is not. Start the command with "
                f"torchrun, or unset {_RUN_ID}."
            )
        return cls(**{field: int(os.environ[name]) for field, name in _VARIABLES.items()})

    def check_regular(self) -> None:
        """Layouts count on nodes of one size, and a rank takes the GPU of its local rank."""
        if self.size != self.num_nodes * self.local_size:
            raise InputError(
                f"torchrun has started {self.size} ranks on {self.num_nodes} nodes, and {self.local_size} on "
                "this one. Give every node the same --nproc-per-node."
            )
        if self.rank != self.node * self.local_size + self.local_rank:
            raise InputError(
                f"Rank {self.rank} has LOCAL_RANK={self.local_rank}. Give every node the same "
                "--nproc-per-node, and leave out torchrun's --virtual-local-rank."
            )


def under_torchrun() -> bool:
    return _RUN_ID in os.environ and not is_child_of_rank()


def mark_as_rank() -> None:
    """A command that this rank starts, as from a callback, inherits its variables and is still no rank."""
    os.environ[_RANKS_PID] = str(os.getpid())


def is_child_of_rank() -> bool:
    return os.environ.get(_RANKS_PID, str(os.getpid())) != str(os.getpid())


def forget_place() -> None:
    """Make this a process of its own."""
    for name in list(os.environ):
        if name in (*_VARIABLES.values(), *_STORE, _RANKS_PID) or name.startswith(("TORCHELASTIC_", "PET_")):
            del os.environ[name]
