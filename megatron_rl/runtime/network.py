"""Finds the address at which other nodes reach this one. Its own name often resolves to 127.0.1.1."""

import ipaddress
import socket


def resolve(name: str) -> str:
    """An IPv4 address if the name has one."""
    return str(min(socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM))[4][0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address_towards(host: str) -> str:
    address = resolve(host)
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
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
