"""Finds ports, and the address at which other nodes reach this one. Its own name often resolves to 127.0.1.1."""

import contextlib
import errno
import functools
import ipaddress
import itertools
import os
import resource
import secrets
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
# A server binds its port long after we chose it. Meanwhile Linux may give any port from 32768 up to an outgoing
# connection, and SGLang takes its own from 22000 up.
PORTS = range(10_000, 22_000)


@functools.cache
def _port_numbers(process: int) -> Iterator[int]:
    """Each process begins elsewhere, even a forked one, and not by the run's seed, which two jobs may share."""
    return itertools.count(secrets.randbelow(len(PORTS)))


def free_port(host: str = LOOPBACK, count: int = 1) -> int:
    """The first of `count` ports in a row, for a child process to bind later.

    None of them is given again until all the others have been.
    """
    in_a_row = 0
    for number in itertools.islice(_port_numbers(os.getpid()), len(PORTS)):
        port = PORTS[number % len(PORTS)]
        if port == PORTS[0]:
            in_a_row = 0
        in_a_row = in_a_row + 1 if _is_free(host, port) else 0
        if in_a_row == count:
            return port - count + 1
    raise OSError(errno.EADDRINUSE, f"every port from {PORTS[0]} to {PORTS[-1]} on {host} is in use")


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=4096)


def allow_many_sockets() -> None:
    """Every request in flight is one, and the usual soft limit is 1,024."""
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def is_server_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and "@" not in url and not parts.query


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_free(host: str, port: int) -> bool:
    try:
        listen(host, port).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def resolve(name: str) -> str:
    """An IPv4 address if the name has one."""
    return str(min(socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM))[4][0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address_towards(host: str) -> str:
    address = resolve(host)
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # picks a route and sends nothing
        return probe.getsockname()[0]


def source_address(own_host: str, peer: str) -> str:
    """The address by which `peer` knows a program that listens on `own_host`, which may stand for all interfaces."""
    address = resolve(own_host)
    return own_address_towards(peer) if ipaddress.ip_address(address).is_unspecified else address


def own_name_is_reachable() -> bool:
    try:
        return not is_loopback(resolve(socket.gethostname()))
    except socket.gaierror:
        return False


def interface_towards(host: str) -> str:
    import psutil

    address = own_address_towards(host)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise OSError(f"no network interface has this node's address {address}; set GLOO_SOCKET_IFNAME")
