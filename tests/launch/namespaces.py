"""Two hosts on one machine: network namespaces joined by a veth pair. Needs root and iproute2.

    with linked_hosts() as (first, second):
        subprocess.run(first.wrap(["hyperlaunch", f"launch.rdzv_endpoint={first.address}", ...]))

The pair has no route to anything else, and no packet leaves the machine.
"""

import functools
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

INTERFACE = "link0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def wrap(self, command: Sequence[str]) -> list[str]:
        """The command that runs `command` on this host, under the same process id."""
        return ["ip", "netns", "exec", self.namespace, *command]

    def limit_rate(self, bytes_per_s: float) -> None:
        """Limit what this host sends. It replaces an earlier limit."""
        # An idle link saves up a burst, which leaves at once, so a large one would carry messages for free.
        # TCP hands over a millisecond's bytes at a time, and tbf spends processor time on cutting what is
        # larger than its burst.
        burst = max(0.002 * bytes_per_s, 2**15)
        shape = ["tbf", "rate", f"{8 * bytes_per_s:.0f}bit", "burst", f"{burst:.0f}", "latency", "200ms"]
        _run("tc", "-n", self.namespace, "qdisc", "replace", "dev", INTERFACE, "root", *shape)

    def set_link(self, up: bool) -> None:
        """Plug or pull the cable. With it pulled, the other host's connections get no answer at all."""
        _run("ip", "-n", self.namespace, "link", "set", INTERFACE, "up" if up else "down")


@functools.cache
def why_unavailable() -> str | None:
    """None where `linked_hosts` works."""
    if not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need iproute2"
    if os.geteuid():
        return "network namespaces need root"
    try:
        with linked_hosts():
            return None
    except OSError as error:
        return str(error)


@contextmanager
def linked_hosts() -> Iterator[tuple[Host, Host]]:
    """The namespaces are removed on the way out."""
    label = secrets.token_hex(4)
    first, second = (Host(f"hyperlaunch-{label}-{number}", f"10.77.0.{number}") for number in (1, 2))
    with ExitStack() as cleanup:
        for host in (first, second):
            _run("ip", "netns", "add", host.namespace)
            cleanup.callback(_run, "ip", "netns", "delete", host.namespace)
        ends = [[INTERFACE, "netns", host.namespace] for host in (first, second)]
        _run("ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1])
        for host in (first, second):
            _run("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            _run("ip", "-n", host.namespace, "link", "set", "lo", "up")
            _run("ip", "-n", host.namespace, "link", "set", INTERFACE, "mtu", "9000")  # as in a cluster
            host.set_link(up=True)
        yield first, second


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
