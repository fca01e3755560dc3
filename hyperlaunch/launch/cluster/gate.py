"""Keep strangers away from a store. torch's store serves whoever connects, so it listens on loopback only.

    a client of the store --> Tunnel -- the network --> Gate --> the store
                    on loopback                                on loopback

On each connection, both ends first show that they know the launch's secret, which is never sent:

    gate      the greeting, the launch's id, a challenge
    tunnel    a challenge, and its signature of both
    gate      its own signature of both, or zeros to refuse
"""

import asyncio
import resource
import secrets
import socket
import threading
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from functools import cache
from typing import Any, TypeVar

from hyperlaunch.launch.cluster.secret import ID_BYTES, SIGNATURE_BYTES, NotAMember, Secret
from hyperlaunch.launch.network import LOOPBACK, listen
from hyperlaunch.launch.notices import say

T = TypeVar("T")
FindSecret = Callable[[bytes], Secret]  # by the launch's id

_GREETING = b"hyperlaunch gate 1\n"
_CHALLENGE_BYTES = 16
_HANDSHAKE_S = 60.0


class _Relay:
    """Takes over `listener`, and serves its connections from a background thread."""

    def __init__(self, listener: socket.socket) -> None:
        self.port: int = listener.getsockname()[1]
        self._server = _run(asyncio.start_server(self._accept, sock=listener, backlog=4096))

    def close(self) -> None:
        """Take no more connections."""
        _loop().call_soon_threadsafe(self._server.close)

    async def _accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, NotAMember):
            # asyncio sets this only on the sockets that it has made.
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._serve(reader, writer)

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        raise NotImplementedError


class Gate(_Relay):
    """Passes the members that connect to `listener` on to the store at `store_port` of loopback."""

    def __init__(self, listener: socket.socket, store_port: int, secret: Secret) -> None:
        self._store_port, self._secret = store_port, secret
        self._refused: set[str] = set()
        super().__init__(listener)

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        await asyncio.wait_for(self._admit(reader, writer), _HANDSHAKE_S)
        from_store, to_store = await asyncio.open_connection(LOOPBACK, self._store_port)
        await asyncio.gather(_copy(reader, to_store), _copy(from_store, writer))

    async def _admit(self, reader: StreamReader, writer: StreamWriter) -> None:
        challenge = secrets.token_bytes(_CHALLENGE_BYTES)
        writer.write(_GREETING + self._secret.launch_id + challenge)
        both = challenge + await reader.readexactly(_CHALLENGE_BYTES)
        if not self._secret.has_signed("tunnel", both, await reader.readexactly(SIGNATURE_BYTES)):
            writer.write(bytes(SIGNATURE_BYTES))
            if (address := writer.get_extra_info("peername")[0]) not in self._refused:
                self._refused.add(address)
                say(f"Refused a connection from {address}, which does not have this launch's secret.")
            raise NotAMember
        writer.write(self._secret.sign("gate", both))


class Tunnel(_Relay):
    """A port on loopback that leads through the gate at `address` and `port`."""

    def __init__(self, address: str, port: int, secret: Secret) -> None:
        self._gate, self._secret = (address, port), secret
        super().__init__(listen(LOOPBACK))

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        from_gate, to_gate = await asyncio.open_connection(*self._gate)
        with closing(to_gate):
            await asyncio.wait_for(_enter(from_gate, to_gate, lambda _: self._secret), _HANDSHAKE_S)
            await asyncio.gather(_copy(reader, to_gate), _copy(from_gate, writer))


def shared_secret(connection: socket.socket, find: FindSecret, timeout_s: float) -> Secret:
    """The secret that the gate at the other end has shown to know. Raises `EOFError` if that is no gate."""

    async def ask() -> Secret:
        reader, writer = await asyncio.open_connection(sock=connection)
        with closing(writer):
            return await asyncio.wait_for(_enter(reader, writer, find), timeout_s)

    return _run(ask())


async def _enter(reader: StreamReader, writer: StreamWriter, find: FindSecret) -> Secret:
    if await reader.readexactly(len(_GREETING)) != _GREETING:
        raise EOFError
    secret = find(await reader.readexactly(ID_BYTES))
    challenge = secrets.token_bytes(_CHALLENGE_BYTES)
    both = await reader.readexactly(_CHALLENGE_BYTES) + challenge
    writer.write(challenge + secret.sign("tunnel", both))
    if not secret.has_signed("gate", both, await reader.readexactly(SIGNATURE_BYTES)):
        raise NotAMember
    return secret


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    # Each rank of the run takes three descriptors at a gate, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="gates", daemon=True).start()
    return loop
