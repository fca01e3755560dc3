"""HTTP calls to a server that may be missing, slow or restarted. No wait here is without an end.

work ── Unavailable ──▶ again, after a pause
  beside it: /health, which ends an attempt on a server that has gone without closing its connections
  above it:  the clock, which ends all on a signal, or when a deadline has passed
"""

import asyncio
import json
import logging
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import aiohttp

from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.launch.cluster.server import API_KEY
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor

log = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_WAIT_S, LATER_WAIT_S = 60.0, 600.0
_TICK_S, _PAUSE_S = 0.1, 0.5
_HEALTH_EVERY_S, _HEALTH_TIMEOUT_S = 2.0, 30.0
_MAX_FAILURES = 4
_BUSY = (408, 429, 502, 503, 504)


class Unavailable(Exception):
    """It may pass, but not if it keeps coming from a healthy server. The text completes "The server ..."."""


class NotReady(Unavailable):
    """The server is away or busy, for as long as a deadline allows."""


class Fault(Unavailable):
    """An error inside the server."""


class Refused(HyperlaunchError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    def __init__(self, config: GenerationConfig, supervisor: Supervisor, how_to_start: str) -> None:
        self._config, self._supervisor, self._how_to_start = config, supervisor, how_to_start
        self.url = config.address.url
        self._key = os.environ.get(API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{API_KEY} has a character that HTTP cannot send. Set it to the server's key.")
        self.is_closed = False
        self._has_answered = self._is_healthy = False
        self._healthy_at = 0.0
        self._working_s = 0.0  # since the last progress, and without the time in which it was away
        self._trouble: str | None = None
        self._num_failures = 0
        self._session: aiohttp.ClientSession

    def run(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Call `attempt` until it no longer raises Unavailable."""
        return asyncio.run(self._run(attempt))

    def note_progress(self) -> None:
        self._working_s, self._num_failures = 0.0, 0

    def error(self, what: str) -> HyperlaunchError:
        """For a server that is set up otherwise than the run needs."""
        return HyperlaunchError(f"generation.server={self.url} {what} {self._how_to_start}")

    async def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST with a body, else GET. Gives the answer's JSON, or None if it is plain text."""
        try:
            method = "GET" if body is None else "POST"
            async with self._session.request(
                method, self.url + path, json=body, allow_redirects=False
            ) as sent:
                status, content = sent.status, await sent.read()
        except aiohttp.ClientSSLError as error:
            raise HyperlaunchError(
                f"generation.server={self.url} cannot be reached securely: {error}. Use http://, or name its "
                "certificate's authority in SSL_CERT_FILE."
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(f"cannot be reached ({_cause(error)})") from None
        answer = None
        with suppress(ValueError):
            answer = json.loads(content)
        if status == 200:
            return answer
        if status == 401:
            state = f"does not take the key in {API_KEY}" if self._key else "asks for an API key"
            raise InputError(f"generation.server={self.url} {state}. Set {API_KEY} to the server's key.")
        what = f"answers {path.partition('?')[0]} with status {status}{self._reason(answer)}"
        if status in _BUSY or status >= 500:
            raise NotReady(what) if status in _BUSY else Fault(what)
        raise Refused(str(self.error(f"{what}.")), status)

    async def _run(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._healthy_at = time.monotonic()
        self.note_progress()
        async with aiohttp.ClientSession(
            # A kept connection may be closed by the server just as it is used again.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),  # The clock has the deadlines.
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
        ) as self._session:
            return await _watched(self._keep_trying(attempt), self._watch_clock())

    async def _keep_trying(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        while True:
            try:
                await self._check_health()
                result = await _watched(attempt(), self._watch_health())
            except Unavailable as trouble:
                self._num_failures = 0 if isinstance(trouble, NotReady) else self._num_failures + 1
                if self._num_failures >= _MAX_FAILURES:
                    raise self.error(
                        f"{trouble}. That came {_MAX_FAILURES} times in a row. See its log."
                    ) from None
                if self._trouble is None:
                    hint = "" if self._has_answered else f" {self._how_to_start}"
                    log.warning(f"The server at {self.url} {trouble}. The run waits, and tries again.{hint}")
                self._trouble = str(trouble)
                await asyncio.sleep(_PAUSE_S)
            else:
                if self._trouble is not None:
                    log.info(f"The server at {self.url} is sampling.")
                self._trouble = None
                return result

    async def _check_health(self) -> None:
        try:
            with suppress(Refused):  # A proxy may pass on only some of the routes.
                await asyncio.wait_for(self.call("/health"), _HEALTH_TIMEOUT_S)
        except (TimeoutError, Unavailable) as error:
            self._is_healthy = False
            raise NotReady(str(error) or "does not answer") from None
        self._healthy_at, self._is_healthy, self._has_answered = time.monotonic(), True, True

    async def _watch_health(self) -> NoReturn:
        while True:
            await asyncio.sleep(min(_HEALTH_EVERY_S, self._wait_s / 4))
            await self._check_health()

    async def _watch_clock(self) -> NoReturn:
        supervisor, timeout_s = self._supervisor, self._config.server_timeout_s
        while True:
            if supervisor.stop_signal is not None:
                raise Stopped(supervisor.stop_signal)
            if self.is_closed:
                raise HyperlaunchError("The run ended while the server sampled.")
            now = time.monotonic()
            if now - self._healthy_at > self._wait_s:
                raise self.error(
                    f"{self._trouble or 'does not answer'}, and the run has waited for {self._wait_s:g} s. "
                    "Check the address, or raise generation.server_wait_s."
                )
            if self._working_s > timeout_s:
                lately = f" It last {self._trouble}." if self._trouble else ""
                raise HyperlaunchError(
                    f"generation.server={self.url} has finished nothing for {timeout_s:g} s.{lately} Look "
                    "at its log, or raise generation.server_timeout_s."
                )
            await asyncio.sleep(_TICK_S)
            self._working_s += time.monotonic() - now if self._is_healthy else 0
            supervisor.beat()  # These deadlines stand in for the launcher's.

    @property
    def _wait_s(self) -> float:
        return self._config.server_wait_s or (LATER_WAIT_S if self._has_answered else FIRST_WAIT_S)

    def _reason(self, answer: Any) -> str:
        """vLLM has three forms for an error."""
        reason = answer.get("error") or answer.get("detail") if isinstance(answer, dict) else None
        text = " ".join(str(reason.get("message") if isinstance(reason, dict) else reason or "").split())
        text = text.replace(self._key, "***") if self._key else text
        return f": {text[:400].rstrip('.')}" if text else ""


async def _watched(work: Coroutine[Any, Any, T], watch: Coroutine[Any, Any, NoReturn]) -> T:
    """The result of `work`, unless `watch` raises first."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(watch)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name is not known"
    if isinstance(error, OSError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return "what answers is no HTTP" if isinstance(error, aiohttp.ClientResponseError) else "it hung up"
