"""Lines of JSON between the launcher and one of its ranks."""

import json
import socket
import threading
from contextlib import suppress
from typing import Any


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.is_open = True
        self._end = end
        self._partial = b""
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._end.fileno()

    def send(self, message: dict[str, Any]) -> None:
        """The other side may have died; `receive` finds that out."""
        with self._sending, suppress(OSError):
            self._end.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        """The whole messages that have arrived. Never waits."""
        while self.is_open:
            try:
                data = self._end.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            self._partial += data
            self.is_open = bool(data)
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.is_open = False
        self._end.close()
