"""Decides which servers a job has, and readies each node to run its own."""

import itertools
import os
import secrets
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_rl.checks.conflicts import colocation_conflicts
from megatron_rl.config.schema import Config
from megatron_rl.layout.ranks import (
    Placement,
    gpus_beside_the_teacher,
    place_servers,
    require_whole_servers,
    teacher_devices,
)
from megatron_rl.models.hf.hub import download_model
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.world import World
from megatron_rl.servers.client import ADMIN_KEY_VARIABLE
from megatron_rl.servers.launch.interpreter import require_same_nccl
from megatron_rl.servers.launch.keeper import Keeper, KeptLaunch, Launch
from megatron_rl.servers.launch.process import ServerLaunch
from megatron_rl.servers.launch.served_model import served_model, served_teacher


class ServerPlan(NamedTuple):
    targets: list[str | Launch]  # on rank 0: a URL to attach to, or how to start a server
    colocated: bool
    admin_key: str
    keeper: Keeper | None = None  # on each node's first rank, where there are several nodes
    teachers: tuple[Launch, ...] = ()  # on rank 0, if the job serves its teacher


def plan_servers(world: World, config: Config, folder: Path, starts_teacher: bool = True) -> ServerPlan:
    """Every rank calls this. A teacher's GPUs stay free even if it is not started."""
    restrict_nccl(world, config)
    plan = _plan_policy_servers(world, config, folder)
    if not (teacher := config.algorithm.distillation.model) or not starts_teacher:
        return plan
    on_gpu = world.device.type == "cuda"
    run_folder = Path(config.run.dir)
    devices = teacher_devices(config, torch.cuda.device_count() if on_gpu else 0, len(world.nodes()[0]))
    if not (teacher_folder := world.on_leader(lambda: download_model(teacher))):
        return plan
    own = config.changed(model={"lora": None}, algorithm={"replay_routes": False}, server={"args": []})
    model = served_teacher(teacher_folder, run_folder, on_gpu)
    launch = ServerLaunch(own, model, on_gpu, devices, run_folder / "logs/teacher.log")
    return plan._replace(teachers=(launch,), admin_key=plan.admin_key or secrets.token_hex(32))


def restrict_nccl(world: World, config: Config) -> None:
    """Every rank calls this. Only a broadcast to attached servers can take a job of one node beyond it."""
    if not config.rollout.servers or config.sync.method == "folder":
        world.keep_nccl_on_loopback()


def _plan_policy_servers(world: World, config: Config, folder: Path) -> ServerPlan:
    admin_key = os.environ.get(ADMIN_KEY_VARIABLE, "")
    if config.rollout.servers:
        return ServerPlan(list(config.rollout.servers), False, admin_key)
    admin_key = world.broadcast(admin_key or secrets.token_hex(32))
    nodes = world.nodes()
    address = world.node_address()
    placement = _agreed_placement(world, config, nodes)
    addresses = world.all_gather(address)
    node = next(index for index, ranks in enumerate(nodes) if world.rank in ranks)
    leads_node = world.rank == nodes[node][0]
    launches = _launches(world, config, folder, placement, nodes, node, addresses) if leads_node else []
    if len(nodes) == 1:
        return ServerPlan(list(launches), placement.colocated, admin_key)

    keeper = Keeper(launches, address, admin_key) if launches else None
    kept = list(filter(None, world.all_gather((keeper.url, launches) if keeper else None)))
    targets: list[str | Launch] = []
    for spanned in itertools.batched(kept, placement.nodes):
        urls, launches_by_node = zip(*spanned)
        for index, parts in enumerate(zip(*launches_by_node)):
            logs = [part.log_file for part in parts]
            targets.append(KeptLaunch(config, list(urls), index, logs, placement.colocated, parts[0].ranks))
    return ServerPlan(targets, placement.colocated, admin_key, keeper)


def _agreed_placement(world: World, config: Config, nodes: list[range]) -> Placement:
    gpus = min(world.all_gather(torch.cuda.device_count() if world.device.type == "cuda" else 0))
    if len(sizes := {len(ranks) for ranks in nodes}) > 1 and gpus:
        raise InputError(
            f"the nodes have from {min(sizes)} to {max(sizes)} ranks, and a job that starts its own servers needs the "
            "same on each; give every node the same --nproc-per-node, or attach to servers with rollout.servers"
        )
    placement = place_servers(config, gpus_beside_the_teacher(config, gpus, len(nodes[0])), len(nodes[0]))
    require_whole_servers(placement, len(nodes))
    if placement.colocated and (findings := list(colocation_conflicts(config))):
        raise InputError("\n".join(f"{keys}: {message}" for keys, message in findings))
    return placement


def _launches(
    world: World,
    config: Config,
    folder: Path,
    placement: Placement,
    nodes: list[range],
    node: int,
    addresses: list[str],
) -> list[ServerLaunch]:
    """This node's servers, or its parts of them. `addresses` has each rank's."""
    on_gpu = world.device.type == "cuda"
    run_folder = Path(config.run.dir)
    model = served_model(folder, run_folder, on_gpu)
    block, node_rank = divmod(node, placement.nodes)
    spanned = nodes[node - node_rank : node - node_rank + placement.nodes]
    launches = []
    for index, devices in enumerate(placement.devices):
        name = f"server-{block * len(placement.devices) + index}" + (f"-part-{node_rank}" if node_rank else "")
        launch = ServerLaunch(config, model, on_gpu, devices, run_folder / f"logs/{name}.log", placement.colocated)
        launch.host = addresses[world.rank]
        launch.nodes = placement.nodes
        launch.node_rank = node_rank
        launch.peers = tuple(addresses[ranks[0]] for ranks in spanned if world.rank not in ranks)
        launch.has_remote_senders = len(nodes) > 1 and not placement.colocated and config.sync.method == "broadcast"
        if placement.colocated:  # a node's rank r has GPU r, and on CPU its first rank feeds them all
            launch.ranks = tuple(ranks[device if on_gpu else 0] for ranks in spanned for device in devices)
        launches.append(launch)
    if (python := launches[0].python) and not placement.colocated and config.sync.method == "broadcast":
        require_same_nccl("the Python of server.command", python.nccl)  # now, not after the servers have loaded
    return launches
