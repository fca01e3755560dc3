"""The store at `launch.rdzv_endpoint`, behind calls that always end and failures that explain themselves."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch import network
from hyperlaunch.launch.cluster.gate import Gate, Tunnel, shared_secret
from hyperlaunch.launch.cluster.secret import NotAMember, Secret, find_secret, given_key, new_secret, refusal
from hyperlaunch.launch.notices import say

if TYPE_CHECKING:
    from torch.distributed import TCPStore

T = TypeVar("T")
_NEW_FILE_S = 20.0  # A network file system may be slow to show the secret.
_STALE_NAME_S = 45.0  # A cluster's DNS keeps an answer for 30 s.
REQUEUE = "HYPERLAUNCH_REQUEUE"


class NodesMissing(HyperlaunchError):
    """With `$HYPERLAUNCH_REQUEUE`, the exit status tells a scheduler that it should only try again."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.exit_status = os.EX_TEMPFAIL if os.environ.get(REQUEUE) == "1" else 1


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

    # From `connect` on:
    store: "TCPStore"
    secret: Secret

    def __init__(self, launch: LaunchConfig) -> None:
        self._host, self._port = launch.endpoint
        self._text, self._timeout_s = launch.rdzv_endpoint, launch.timeout_s
        self.answer_timeout_s = min(max(launch.timeout_s, 5.0), 60.0)
        """For an answer that is due at once."""
        self._has_given_key = given_key() is not None
        self._server: TCPStore | None = None
        self._tunnel: Tunnel | None = None
        self._hosted = ExitStack()
        self._address = self._find_address()
        self._listener = network.claim_endpoint(self._host, self._address, self._port)
        self.is_here = self._listener is not None

    def __str__(self) -> str:
        return str(self._text)

    def connect(self, own_launch: dict[str, Any], secret_folder: Path) -> dict[str, Any]:
        """Open the store. Returns what the node that hosts it gave as `own_launch`."""
        from hyperlaunch.launch.nodes import serve_store

        if self._listener is not None and self._server is None:
            self.secret = self._hosted.enter_context(new_secret(secret_folder))
            self._server = serve_store(self.answer_timeout_s)
            self._server.set("launch", json.dumps(own_launch))
            self._hosted.callback(Gate(self._listener, self._server.port, self.secret).close)
        try:
            self.store, hosts_launch = self._retry(partial(self._open, secret_folder))
        except NotAMember:
            raise refusal(str(self), secret_folder) from None
        self.own_address = network.address_towards(self._address)
        self.own_name = f"{socket.gethostname()} ({self.own_address})"
        return hosts_launch

    def ask(self, call: Callable[["TCPStore"], T]) -> T:
        store = self.store
        return within(self.answer_timeout_s, lambda: call(store))

    def close(self) -> None:
        self._hosted.close()
        if self._tunnel is not None:
            self._tunnel.close()

    def _find_address(self) -> str:
        """The name of a replaced pod leads to the old one for a while, even from the new one."""
        deadline = time.monotonic() + min(_STALE_NAME_S, self._timeout_s)
        is_own_name = self._host.partition(".")[0] == socket.gethostname()
        while True:
            address = self._retry(lambda: network.resolve(self._host))
            if not is_own_name or network.is_own(address) or time.monotonic() > deadline:
                return address
            time.sleep(0.5)

    def _open(self, secret_folder: Path) -> tuple["TCPStore", dict[str, Any]]:
        from torch.distributed import TCPStore

        if not self.is_here:  # A container that starts again may have a new address.
            self._address = network.resolve(self._host)
        # torch's client retries in silence, and does not say why it gave up.
        connection = socket.create_connection((self._address, self._port), min(self._timeout_s, 3))
        find = (lambda _: self.secret) if self.is_here else partial(find_secret, secret_folder)
        try:
            self.secret = shared_secret(connection, find, self.answer_timeout_s)
        except (EOFError, OSError) as error:
            raise StoreLost from error
        if self._tunnel is not None:
            self._tunnel.close()
        self._tunnel = Tunnel(self._address, self._port, self.secret)
        port, timeout = self._tunnel.port, timedelta(seconds=self.answer_timeout_s)

        def open_store() -> tuple[TCPStore, dict[str, Any]]:
            store = TCPStore(network.LOOPBACK, port, timeout=timeout)
            return store, json.loads(store.get("launch"))

        return within(self.answer_timeout_s, open_store)

    def _retry(self, attempt: Callable[[], T]) -> T:
        started, told = time.monotonic(), False
        refused_at = None
        while True:
            try:
                return attempt()
            except NotAMember:
                refused_at = refused_at or time.monotonic()
                if self._has_given_key or time.monotonic() > refused_at + min(_NEW_FILE_S, self._timeout_s):
                    raise
                time.sleep(0.5)
                continue
            except (OSError, StoreLost) as error:
                problem = _explain(error)
            waited_s = time.monotonic() - started
            if waited_s + 0.5 > self._timeout_s:
                raise NodesMissing(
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
