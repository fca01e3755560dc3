"""What the nodes write for each other in the endpoint's store. Any call here may raise `StoreLost`."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from hyperlaunch.launch.cluster.endpoint import Endpoint
from hyperlaunch.launch.ranks.processes import Job
from hyperlaunch.launch.ranks.round_result import RoundResult


class RoundStore:
    """The keys of one round, with JSON values."""

    def __init__(self, endpoint: Endpoint, number: int = 0) -> None:
        self.number = number
        self._endpoint, self._ask = endpoint, endpoint.ask

    def next(self) -> "RoundStore":
        return RoundStore(self._endpoint, self.number + 1)

    def write(self, name: str, value: Any) -> None:
        self._ask(lambda store: store.set(self._key(name), json.dumps(value)))

    def wait_for(self, names: Iterable[str]) -> list[Any]:
        keys = [self._key(name) for name in names]
        return [json.loads(value) for value in self._ask(lambda store: store.multi_get(keys))] if keys else []

    def read(self, name: str) -> Any:
        """None if nobody has written it."""
        return self.wait_for([name])[0] if self._ask(lambda store: store.check([self._key(name)])) else None

    def count(self, name: str, more: int = 0) -> int:
        return self._ask(lambda store: store.add(self._key(name), more))

    def arrive(self, node: Any) -> None:
        self.write(f"arrival {self.count('arrivals', 1) - 1}", node)

    def arrivals(self) -> list[Any]:
        return self.wait_for(f"arrival {index}" for index in range(self.count("arrivals")))

    def verdict(self) -> RoundResult | None:
        fields = self.read("verdict")
        return RoundResult(**fields) if fields else None

    def propose(self, verdict: RoundResult) -> RoundResult:
        """The first verdict stands."""
        text = json.dumps(asdict(verdict))
        return RoundResult(
            **json.loads(self._ask(lambda store: store.compare_set(self._key("verdict"), "", text)))
        )

    def rendezvous(self, job: Job) -> DynamicRendezvousHandler:
        """Each round has its own, so that a dead node's entry never holds up the next."""
        name, timeout_s = self._key("rendezvous"), job.run.launch.timeout_s
        timeout = RendezvousTimeout(timedelta(seconds=timeout_s), timedelta(seconds=min(15, timeout_s / 4)))
        least, most, address = job.node_counts[0], job.node_counts[-1], self._endpoint.own_address
        return self._ask(
            lambda store: DynamicRendezvousHandler.from_backend(
                name, store, C10dRendezvousBackend(store, name), least, most, address, timeout
            )
        )

    def _key(self, name: str) -> str:
        return f"round-{self.number}/{name}"
