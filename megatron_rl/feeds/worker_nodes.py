"""Readies the job's other nodes to run its rewards, agents and sandboxes."""

import secrets
from typing import NamedTuple

from megatron_rl.config.schema import Config
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.hosts import Host, Listener
from megatron_rl.runtime.world import World
from megatron_rl.servers.client import ADMIN_KEY_VARIABLE, KEY_VARIABLES


class WorkerNodes(NamedTuple):
    hosts: list[Host]  # all but rank 0's node
    listener: Listener | None = None  # on the first rank of each of those


def named_hosts(config: Config, admin_key: str) -> list[Host]:
    if config.rollout.worker_hosts and not admin_key:
        raise InputError(f"rollout.worker_hosts needs the key of those nodes; set {ADMIN_KEY_VARIABLE}")
    places = [place.rpartition(":") for place in config.rollout.worker_hosts]
    return [Host(address.strip("[]"), int(port), admin_key) for address, _, port in places]


def open_worker_nodes(world: World, config: Config, admin_key: str) -> WorkerNodes:
    """Every rank calls this."""
    if not config.rollout.spread_workers:
        return WorkerNodes([])
    further = named_hosts(config, admin_key)
    _, *other_nodes = world.nodes()
    if not other_nodes:
        return WorkerNodes(further)
    # The servers get the admin key in plain HTTP, so the trainer's nodes use one that travels only between the ranks.
    key = world.broadcast(secrets.token_hex(32))
    address = world.node_address()
    listener = Listener(address, key, KEY_VARIABLES) if any(world.rank == ranks[0] for ranks in other_nodes) else None
    hosts = [host for host in world.all_gather(listener.host if listener else None) if host]
    return WorkerNodes(hosts + further, listener)
