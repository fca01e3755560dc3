"""Gather the nodes of one round, with torchrun's c10d rendezvous.

Each round has a rendezvous of its own, so that a dead node's entry never holds up the next. It is closed once
the nodes have met, and a node that finds it closed waits for the next round.
"""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousGracefulExitError,
    RendezvousStateError,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousBackend,
    RendezvousTimeout,
)

from hyperlaunch.errors import InputError
from hyperlaunch.launch.cluster.endpoint import Endpoint, NodesMissing, within
from hyperlaunch.launch.cluster.round_store import RoundStore
from hyperlaunch.launch.cluster.secret import SIGNATURE_BYTES, Secret
from hyperlaunch.launch.nodes import RoundMissed
from hyperlaunch.launch.notices import say
from hyperlaunch.launch.ranks.round_result import RoundResult

_LAST_CALL_S = 15.0
"""How long a range of nodes waits for more, once the fewest are there."""


class SignedBackend(RendezvousBackend):
    """torch unpickles the state of a rendezvous, so it gets none that a member has not signed.

    The gate alone would not do: any user of the endpoint's machine can reach the store on loopback.
    """

    def __init__(self, backend: RendezvousBackend, secret: Secret, purpose: str) -> None:
        self._backend, self._secret, self._purpose = backend, secret, purpose

    @property
    def name(self) -> str:
        return self._backend.name

    def get_state(self) -> tuple[bytes, Any] | None:
        found = self._backend.get_state()
        return None if found is None else (self._checked(found[0]), found[1])

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        found = self._backend.set_state(self._secret.sign(self._purpose, state) + state, token)
        return None if found is None else (self._checked(found[0]), found[1], found[2])

    def _checked(self, signed: bytes) -> bytes:
        signature, state = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
        if not self._secret.has_signed(self._purpose, state, signature):
            raise RendezvousStateError("No node of this launch has signed the state of the rendezvous.")
        return state


class Rendezvous:
    def __init__(
        self, endpoint: Endpoint, store: RoundStore, node_counts: Sequence[int], timeout_s: float
    ) -> None:
        self._endpoint, self._store, self._timeout_s = endpoint, store, timeout_s
        self._fewest, self._most = node_counts[0], node_counts[-1]
        name = store.key("rendezvous")
        last_call_s = min(_LAST_CALL_S, timeout_s / 4)
        timeout = RendezvousTimeout(timedelta(seconds=timeout_s), timedelta(seconds=last_call_s))
        # torch numbers the nodes in the order of this name. The one that holds the run's lock gets rank 0.
        own_name = f"{0 if endpoint.is_here else 1} {endpoint.own_address}"
        self.handler = endpoint.ask(
            lambda tcp_store: DynamicRendezvousHandler.from_backend(
                name,
                tcp_store,
                SignedBackend(C10dRendezvousBackend(tcp_store, name), endpoint.secret, name),
                self._fewest,
                self._most,
                own_name,
                timeout,
            )
        )

    def meet(self, join: Callable[[], None]) -> None:
        """Returns when the nodes have met. Raises `RoundMissed` if this node is not among them."""
        while not self._try_to_meet(join):
            say("Waiting for a node that is still preparing its model or data.")
        self.close()

    def close(self) -> None:
        within(self._endpoint.answer_timeout_s, self.handler.shutdown)

    def _try_to_meet(self, join: Callable[[], None]) -> bool:
        """False if the time ran out while a node was still preparing."""
        num_beats = self._store.count_preparing_beats()
        try:
            within(self._timeout_s + self._endpoint.answer_timeout_s, join)
        except (RendezvousClosedError, RendezvousGracefulExitError):
            raise RoundMissed(self._wait_for_next_round()) from None
        except RendezvousTimeoutError:
            if result := self._store.result():
                self._store.acknowledge()
                raise RoundMissed(result) from None
            if self._store.count_preparing_beats() != num_beats:
                return False
            names = [name for name, _ in self._store.arrivals()]
            raise NodesMissing(
                f"Only {len(names)} of {self._fewest} nodes came to {self._endpoint} within "
                f"{self._timeout_s:g} s (launch.timeout_s): {', '.join(names)}. Start the same command on "
                "the others, or let fewer do with a range in launch.nnodes."
            ) from None
        return True

    def _wait_for_next_round(self) -> RoundResult:
        """A round with room is asked to end. A full one may have just lost the node that this replaces."""
        deadline = time.monotonic() + self._timeout_s + self._endpoint.answer_timeout_s
        while not (result := self._store.result()):
            start = self._store.start()
            if start and start.num_nodes < self._most:
                self._store.request_to_join()
            elif time.monotonic() > deadline:
                raise InputError(
                    f"The run at {self._endpoint} has all its {self._most} nodes already. "
                    "Give another launch its own port in launch.rdzv_endpoint, and its own run.dir."
                )
            time.sleep(0.25)
        self._store.acknowledge()
        # The failure of a round that ran without this node does not count against its restarts.
        return RoundResult(0, again=True) if result.again else result
