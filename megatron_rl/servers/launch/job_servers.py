"""Decides which servers a job has, and readies each node to run its own."""

import itertools
import os
import secrets
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_rl.checks.conflicts import colocation_conflicts
from megatron_rl.config.schema import Config
from megatron_rl.layout.servers import ServerPlacement, place_servers, teacher_devices
from megatron_rl.models.hf.hub import download_model
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.world import World
from megatron_rl.servers.client import ADMIN_KEY_VARIABLE
from megatron_rl.servers.launch.interpreter import require_same_nccl
from megatron_rl.servers.launch.keeper import Keeper, KeptLaunch, Launch, Target
from megatron_rl.servers.launch.process import ServerLaunch
from megatron_rl.servers.launch.served_model import served_model, served_teacher


class JobServers(NamedTuple):
    targets: list[Target]  # on rank 0
    colocated: bool
    admin_key: str
    keeper: Keeper | None = None  # on each node's first rank, where there are several nodes
    teachers: tuple[Launch, ...] = ()  # on rank 0, if the job serves its teacher


def prepare_servers(world: World, config: Config, folder: Path, starts_teacher: bool = True) -> JobServers:
    """Every rank calls this. A teacher's GPUs stay free even if it is not started."""
    restrict_nccl(world, config)
    servers = _policy_servers(world, config, folder)
    distillation = config.algorithm.distillation
    teacher = distillation.model
    if not teacher or not starts_teacher:
        return servers
    on_gpu = world.device.type == "cuda"
    run_folder = Path(config.run.dir)
    devices = teacher_devices(distillation.tensor, torch.cuda.device_count() if on_gpu else 0, len(world.nodes()[0]))
    teacher_folder = world.on_leader(lambda: download_model(teacher))
    if not teacher_folder:
        return servers
    for_teacher = config.changed({"model.lora": None, "algorithm.replay_routes": False, "server.args": []})
    model = served_teacher(teacher_folder, run_folder, on_gpu)
    launch = ServerLaunch(for_teacher, model, on_gpu, devices, run_folder / "logs/teacher.log")
    return servers._replace(teachers=(launch,), admin_key=servers.admin_key or secrets.token_hex(32))


def restrict_nccl(world: World, config: Config) -> None:
    """Every rank calls this. Only a broadcast to attached servers can take a job of one node beyond it."""
    if not config.rollout.servers or config.sync.method == "folder":
        world.keep_nccl_on_loopback()


def _policy_servers(world: World, config: Config, folder: Path) -> JobServers:
    admin_key = os.environ.get(ADMIN_KEY_VARIABLE, "")
    if config.rollout.servers:
        return JobServers(list(config.rollout.servers), False, admin_key)
    admin_key = world.broadcast(admin_key or secrets.token_hex(32))
    nodes = world.nodes()
    address = world.node_address()
    placement = _agreed_placement(world, config, nodes)
    addresses = world.all_gather(address)
    leads_node = any(world.rank == ranks[0] for ranks in nodes)
    launches = _launches(world, config, folder, placement, nodes, addresses) if leads_node else []
    if len(nodes) == 1:
        return JobServers(list(launches), placement.colocated, admin_key)

    keeper = Keeper(launches, address, admin_key) if launches else None
    kept = list(filter(None, world.all_gather((keeper.url, launches) if keeper else None)))
    targets: list[Target] = []
    for spanned in itertools.batched(kept, placement.nodes):
        urls, launches_by_node = zip(*spanned)
        for index, parts in enumerate(zip(*launches_by_node)):
            logs = [part.log_file for part in parts]
            targets.append(KeptLaunch(config, list(urls), index, logs, placement.colocated, parts[0].ranks))
    return JobServers(targets, placement.colocated, admin_key, keeper)


def _agreed_placement(world: World, config: Config, nodes: list[range]) -> ServerPlacement:
    gpus = min(world.all_gather(torch.cuda.device_count() if world.device.type == "cuda" else 0))
    sizes = {len(ranks) for ranks in nodes}
    if len(sizes) > 1 and gpus:
        raise InputError(
            f"the nodes have from {min(sizes)} to {max(sizes)} ranks, and a job that starts its own servers needs the "
            "same on each; give every node the same --nproc-per-node, or attach to servers with rollout.servers"
        )
    placement = place_servers(config, gpus, len(nodes[0]), len(nodes))
    findings = list(colocation_conflicts(config))
    if placement.colocated and findings:
        raise InputError("\n".join(f"{keys}: {message}" for keys, message in findings))
    return placement


def _launches(
    world: World, config: Config, folder: Path, placement: ServerPlacement, nodes: list[range], addresses: list[str]
) -> list[ServerLaunch]:
    """This node's servers, or its parts of them. `addresses` has each rank's."""
    on_gpu = world.device.type == "cuda"
    run_folder = Path(config.run.dir)
    model = served_model(folder, run_folder, on_gpu, config.server.in_fp8)
    broadcasts = not placement.colocated and config.sync.method != "folder"
    node = next(index for index, ranks in enumerate(nodes) if world.rank in ranks)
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
        launch.has_remote_senders = len(nodes) > 1 and broadcasts
        if placement.colocated:  # a node's rank r has GPU r, and on CPU its first rank feeds them all
            launch.ranks = tuple(ranks[device if on_gpu else 0] for ranks in spanned for device in devices)
        launches.append(launch)
    python = launches[0].python
    if python and broadcasts:
        require_same_nccl("the Python of server.command", python.nccl)  # now, not after the servers have loaded
    return launches
