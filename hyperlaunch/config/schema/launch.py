"""The keys that say where a run's ranks start, and what happens when one fails."""

import re
from dataclasses import dataclass

from hyperlaunch.config.schema.keys import Section, key
from hyperlaunch.errors import InputError

DEFAULT_PORT = 29400
_NODES = re.compile(r"([0-9]{1,5})(?::([0-9]{1,5}))?")
_NAME = r"[\w-]{1,63}(?:\.[\w-]{1,63})*\.?"
_ENDPOINT = re.compile(rf"(?:\[([0-9A-Fa-f:.]+)\]|({_NAME}))(?::([0-9]{{1,5}}))?", re.ASCII)


@dataclass(frozen=True)
class LaunchConfig(Section):
    prefix = "launch"
    device: str = key("auto", "auto: cuda where torch sees a GPU, else cpu.", choices=("auto", "cpu", "cuda"))
    nproc_per_node: int | None = key(
        None, "Ranks on each node. null: one for each GPU; on CPU the fewest the layout needs.", minimum=1
    )
    nnodes: str = key("1", "The number of nodes, or a range such as 1:4 within which nodes come and go.")
    rdzv_endpoint: str | None = key(
        None, f"HOST[:PORT] of one of the nodes, where all of them meet. The port defaults to {DEFAULT_PORT}."
    )
    max_restarts: int = key(3, "How often a dead or silent rank may restart the run.", minimum=0)
    timeout_s: float = key(600.0, "How long a rank may stay silent, and a node may be missing.", minimum=1)

    def check(self) -> None:
        if self.timeout_s > 1e6:
            raise InputError(f"launch.timeout_s={self.timeout_s} is too large. Use 1000000 or less.")
        _parse_nodes(self.nnodes)
        if self.rdzv_endpoint is not None:
            _split_endpoint(self.rdzv_endpoint)

    @property
    def node_counts(self) -> range:
        """Every number of nodes that the run may have."""
        return _parse_nodes(self.nnodes)

    @property
    def endpoint(self) -> tuple[str, int]:
        """The host and port where the nodes meet. Only a launch needs them; a plan does not."""
        if self.rdzv_endpoint is None:
            raise InputError(
                f"launch.nnodes={self.nnodes} needs launch.rdzv_endpoint. Give every node the address of "
                f"the same one of them, such as launch.rdzv_endpoint=10.0.0.1:{DEFAULT_PORT}."
            )
        return _split_endpoint(self.rdzv_endpoint)


def _parse_nodes(text: str) -> range:
    match = _NODES.fullmatch(str(text))
    counts = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not counts or counts[0] < 1:
        raise InputError(f"launch.nnodes={text} is not a node count. Use 1 or more, or a range such as 1:4.")
    return counts


def _split_endpoint(text: str) -> tuple[str, int]:
    match = _ENDPOINT.fullmatch(text)
    port = int(match[3] or DEFAULT_PORT) if match else 0
    if not match or not 0 < port < 65536:
        raise InputError(
            f"launch.rdzv_endpoint={text} is not HOST or HOST:PORT. "
            f"Use a form such as node0, 10.0.0.1:{DEFAULT_PORT} or [fd00::1]:{DEFAULT_PORT}."
        )
    return match[1] or match[2], port
