"""The store at `launch.rdzv_endpoint`, behind calls that always end and failures that explain themselves."""

import json
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch import network
from hyperlaunch.launch.notices import say

if TYPE_CHECKING:
    from torch.distributed import TCPStore

T = TypeVar("T")


class StoreLost(Exception):
    """The store is gone, or a key that another node should have set never came."""


def within(seconds: float, call: Callable[[], T]) -> T:
    """Make a call to a store from a thread.

    Such a call is deaf to signals, and waits for a machine that has lost power as long as TCP does.
    """
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return result.result(seconds)
    except (RuntimeError, OSError) as error:  # torch's errors, and our own timeout
        raise StoreLost from error


class Endpoint:
    """Whether this node hosts the store is known at once, without torch; `connect` comes later."""

    store: "TCPStore"

    def __init__(self, launch: LaunchConfig) -> None:
        self._host, self._port = launch.endpoint
        self._text, self._timeout_s = launch.rdzv_endpoint, launch.timeout_s
        self.answer_timeout_s = min(max(launch.timeout_s, 5.0), 60.0)
        """For an answer that is due at once."""
        self._server: TCPStore | None = None
        self._address = self._retry(lambda: network.resolve(self._host))
        self._listener = network.claim_endpoint(self._host, self._address, self._port)
        self.is_here = self._listener is not None

    def __str__(self) -> str:
        return str(self._text)

    def connect(self, own_launch: dict[str, Any]) -> dict[str, Any]:
        """Open the store. Returns what the node that hosts it gave as `own_launch`."""
        from hyperlaunch.launch.nodes import serve_store

        if self._listener is not None and self._server is None:
            self._server = serve_store(self._listener, self._address, self.answer_timeout_s)
            self._server.set("launch", json.dumps(own_launch))
        self.store, hosts_launch = self._retry(self._open)
        self.own_address = network.address_towards(self._address)
        self.own_name = f"{socket.gethostname()} ({self.own_address})"
        return hosts_launch

    def ask(self, call: Callable[["TCPStore"], T]) -> T:
        store = self.store
        return within(self.answer_timeout_s, lambda: call(store))

    def _open(self) -> tuple["TCPStore", dict[str, Any]]:
        from torch.distributed import TCPStore

        if not self.is_here:  # A container that starts again may have a new address.
            self._address = network.resolve(self._host)
        # torch's client retries in silence, and does not say why it gave up.
        socket.create_connection((self._address, self._port), min(self._timeout_s, 3)).close()

        def open_store() -> tuple[TCPStore, dict[str, Any]]:
            store = TCPStore(self._address, self._port, timeout=timedelta(seconds=self.answer_timeout_s))
            return store, json.loads(store.get("launch"))

        return within(self.answer_timeout_s, open_store)

    def _retry(self, attempt: Callable[[], T]) -> T:
        started, told = time.monotonic(), False
        while True:
            try:
                return attempt()
            except (OSError, StoreLost) as error:
                problem = _explain(error)
            waited_s = time.monotonic() - started
            if waited_s + 0.5 > self._timeout_s:
                raise HyperlaunchError(
                    f"No launcher answered at launch.rdzv_endpoint={self._text} within {self._timeout_s:g} s "
                    f"(launch.timeout_s): {problem}. The endpoint must be an address of one of the nodes, "
                    f"that node must run the same command, and the others must reach its port {self._port}."
                )
            if waited_s > 2 and not told:
                told = True
                say(f"Waiting up to {self._timeout_s:g} s for {self._text}: {problem}.")
            time.sleep(0.5)


def _explain(error: Exception) -> str:
    if isinstance(error, StoreLost):
        return "what listens there does not answer as a launcher does"
    if isinstance(error, socket.gaierror):
        return "that name does not resolve"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    return f"it cannot be reached ({getattr(error, 'strerror', None) or 'no answer'})"
