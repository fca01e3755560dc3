"""Addresses, found from routes and never from the host's name, which often resolves to 127.0.1.1."""

import ipaddress
import os
import socket

import psutil

LOOPBACK = "127.0.0.1"


def resolve(host: str) -> str:
    """One address of `host`, IPv4 where it has both kinds, so that every node picks the same."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def address_towards(address: str) -> str:
    """The address that this machine has on its route to `address`. Connecting by UDP sends nothing."""
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def interfaces() -> dict[str, str]:
    """The name of the interface that has each of this machine's addresses."""
    return {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def is_own(address: str) -> bool:
    return is_loopback(address) or address in interfaces()


def socket_settings(own_address: str) -> dict[str, str]:
    """The variables that have gloo and NCCL use this address. The user's own win."""
    interface = interfaces()[own_address]
    settings = {
        # gloo then reads the ranks' addresses in batches, and not with a round trip for each pair.
        "GLOO_ENABLE_STORE_V2_API": "1",
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",
    }
    return {name: os.environ.get(name, value) for name, value in settings.items()}


def listen(address: str, port: int = 0) -> socket.socket:
    """A socket on that address alone. torch's own servers listen on every interface."""
    return socket.create_server((address, port), family=_family(address), backlog=4096)


def claim_endpoint(host: str, address: str, port: int) -> socket.socket | None:
    """Listen on the endpoint if it is on this machine, and no other launcher here has it."""
    if not is_own(address):
        return None
    # Other machines may know this name by an address that this one cannot look up.
    only_here = is_loopback(address) and host not in (address, "localhost")
    try:
        return listen("0.0.0.0" if only_here else address, port)
    except OSError:
        return None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
