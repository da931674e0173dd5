"""Finds ports, and the address at which other nodes reach this one. Its own name often resolves to 127.0.1.1."""

import errno
import ipaddress
import itertools
import secrets
import socket

LOOPBACK = "127.0.0.1"
# A server binds its port long after we chose it. Meanwhile Linux may give any port from 32768 up to an outgoing
# connection, and SGLang takes its own from 22000 up.
PORTS = range(10_000, 22_000)
_port_numbers = itertools.count(secrets.randbelow(len(PORTS)))  # not the run's seed, which two jobs may share


def free_port(host: str = LOOPBACK) -> int:
    """A port for a child process to bind later. It is not given again until all the others have been."""
    for number in itertools.islice(_port_numbers, len(PORTS)):
        port = PORTS[number % len(PORTS)]
        try:
            socket.create_server((host, port), family=_family(host)).close()
            return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"every port from {PORTS[0]} to {PORTS[-1]} on {host} is in use")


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


def own_name_is_reachable() -> bool:
    try:
        return not is_loopback(resolve(socket.gethostname()))
    except socket.gaierror:
        return False


def interface_towards(host: str) -> str:
    import psutil

    own = own_address_towards(host)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            return name
    raise OSError(f"no network interface has this node's address {own}; set GLOO_SOCKET_IFNAME")
