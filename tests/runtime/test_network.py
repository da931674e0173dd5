"""Ports for child processes."""

import itertools
import socket

import pytest

from megatron_rl.runtime import network


def test_a_port_is_not_one_that_linux_or_another_call_may_give_away():
    ports = [network.free_port() for _ in range(200)]
    assert len(set(ports)) == 200 and max(ports) < 32768


def test_ports_in_use_are_passed_over(monkeypatch):
    taken, free = network.free_port(), network.free_port()
    monkeypatch.setattr(network, "PORTS", [taken, free])
    monkeypatch.setattr(network, "_port_numbers", lambda _: itertools.count())
    with socket.create_server((network.LOOPBACK, taken)):
        assert network.free_port() == free
        with socket.create_server((network.LOOPBACK, free)), pytest.raises(OSError, match="every port"):
            network.free_port()


def test_a_block_of_ports_has_none_in_use(monkeypatch):
    first = network.free_port(count=6)
    monkeypatch.setattr(network, "PORTS", range(first, first + 6))
    monkeypatch.setattr(network, "_port_numbers", lambda _: itertools.count())
    with network.listen(network.LOOPBACK, first + 2):
        assert network.free_port(count=3) == first + 3
