"""What the nodes of a round write for each other in the endpoint's store. Any call may raise `StoreLost`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from hyperlaunch.launch.cluster.endpoint import Endpoint
from hyperlaunch.launch.cluster.node_monitor import NodeStatus
from hyperlaunch.launch.ranks.round_result import RankState, RoundResult

_PREPARING_BEATS = "preparing"
"""The only key that belongs to no round."""


class RoundStart(NamedTuple):
    address: str
    """With `port`, where the ranks find each other."""
    port: int
    num_nodes: int


class RoundStore:
    def __init__(self, endpoint: Endpoint, number: int = 0) -> None:
        self.number = number
        self._endpoint, self._ask = endpoint, endpoint.ask

    def next(self) -> "RoundStore":
        return RoundStore(self._endpoint, self.number + 1)

    def key(self, name: str) -> str:
        return f"round-{self.number}/{name}"

    def beat_while_preparing(self) -> None:
        self._ask(lambda store: store.add(_PREPARING_BEATS, 1))

    def count_preparing_beats(self) -> int:
        return self._ask(lambda store: store.add(_PREPARING_BEATS, 0))

    def arrive(self, name: str, address: str) -> None:
        position = self._add("arrivals", 1) - 1
        self._write(f"arrival {position}", [name, address])

    def arrivals(self) -> list[tuple[str, str]]:
        """The name and the address of each node that has come to this round."""
        return self._wait_for(f"arrival {position}" for position in range(self._add("arrivals", 0)))

    def announce_start(self, start: RoundStart) -> None:
        self._write("start", start)

    def start(self) -> RoundStart | None:
        return self.wait_for_start() if self._has("start") else None

    def wait_for_start(self) -> RoundStart:
        (fields,) = self._wait_for(["start"])
        return RoundStart(*fields)

    def write_status(self, index: int, status: NodeStatus) -> None:
        self._write(f"node {index}", asdict(status))

    def read_statuses(self, indices: Sequence[int]) -> dict[int, NodeStatus]:
        statuses = {}
        for index, fields in zip(indices, self._wait_for(f"node {index}" for index in indices), strict=True):
            fields["ranks"] = [RankState(**state) for state in fields["ranks"]]
            statuses[index] = NodeStatus(**fields)
        return statuses

    def request_to_join(self) -> None:
        self._add("join requests", 1)

    def has_join_request(self) -> bool:
        return self._add("join requests", 0) > 0

    def propose(self, result: RoundResult) -> RoundResult:
        """Returns the first result that any node proposed."""
        ours = json.dumps(asdict(result))
        first = self._ask(lambda store: store.compare_set(self.key("result"), "", ours))
        return RoundResult(**json.loads(first))

    def result(self) -> RoundResult | None:
        if not self._has("result"):
            return None
        (fields,) = self._wait_for(["result"])
        return RoundResult(**fields)

    def acknowledge(self) -> None:
        """This node has read the result."""
        self._add("acknowledgements", 1)

    def all_have_acknowledged(self) -> bool:
        return self._add("acknowledgements", 0) >= self._add("arrivals", 0)

    def _write(self, name: str, value: Any) -> None:
        self._ask(lambda store: store.set(self.key(name), json.dumps(value)))

    def _has(self, name: str) -> bool:
        return self._ask(lambda store: store.check([self.key(name)]))

    def _wait_for(self, names: Iterable[str]) -> list[Any]:
        keys = [self.key(name) for name in names]
        if not keys:
            return []
        return [json.loads(value) for value in self._ask(lambda store: store.multi_get(keys))]

    def _add(self, name: str, amount: int) -> int:
        """Returns the counter's new value."""
        return self._ask(lambda store: store.add(self.key(name), amount))
