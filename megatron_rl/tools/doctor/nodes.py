"""What each node of a job has installed, and what about that would stop a launch."""

import os
import shutil
import socket
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from megatron_rl.config.cuda_settings import MAX_CONNECTIONS, needs_ordered_launches
from megatron_rl.config.schema import Config
from megatron_rl.planning.cluster import Allocation
from megatron_rl.planning.hardware import Card
from megatron_rl.planning.memory import GIB
from megatron_rl.policy.extensions import EXTENSIONS
from megatron_rl.runtime import network
from megatron_rl.servers.launch.cuda_libraries import nccl_version
from megatron_rl.tracking.run_folder import package_versions


@dataclass
class Node:
    name: str
    versions: dict[str, str]
    hardware: str
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


def node_name() -> str:
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    if "SLURMD_NODENAME" not in os.environ and os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
        name += f" (node {os.environ['GROUP_RANK']})"  # containers often share a name
    return name


def slurm_memory_gib() -> float | None:
    """What Slurm lets this job use on this node, if it has set a limit."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    mib = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu
    return mib / 1024 if mib > 1 else None  # a Slurm that does not count memory says that a node has 1 MiB


def own_allocation(device: torch.device) -> Allocation:
    """The trainer's nodes, taken to be like this one. Nodes of attached servers are not this job's to judge."""
    memory = slurm_memory_gib() or psutil.virtual_memory().total / GIB
    if device.type != "cuda":
        return Allocation(_node_count(), server_nodes=0, gpus_per_node=0, node_memory_gib=memory)
    card = Card(gib=torch.cuda.get_device_properties(device).total_memory / GIB)
    return Allocation(_node_count(), 0, torch.cuda.device_count(), card, memory)


def inspect_node(on_gpu: bool) -> Node:
    """What matters on trainer nodes and server nodes alike."""
    node = Node(node_name(), package_versions(), f"{len(os.sched_getaffinity(0))} cores")
    if on_gpu:
        node.versions["NCCL"] = nccl_version()
        node.hardware += f", {torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
        node.problems += _missing_build_tools()
    return node


def inspect_trainer_node(config: Config, on_gpu: bool, host_gib_needed: float) -> Node:
    node = inspect_node(on_gpu)
    if on_gpu:
        # The job would go on without a broken extension, which is a surprise unless it asked for the local layers.
        faults = [extension.fault for extension in EXTENSIONS if extension.fault]
        (node.cautions if config.model.layers == "local" else node.problems).extend(faults)
        if needs_ordered_launches(config.parallel) and os.environ.get(MAX_CONNECTIONS, "1") != "1":
            node.cautions.append(f"{MAX_CONNECTIONS} is not 1, so Megatron's collectives overlap less; unset it")
    # A node that is too small as a whole has only earned a warning, since the need is an upper estimate.
    limit = slurm_memory_gib()
    if limit and limit < min(host_gib_needed, 0.8 * psutil.virtual_memory().total / GIB):
        node.problems.append(
            f"Slurm allows this job {limit:.0f} GiB of host memory, and it needs up to {host_gib_needed:.0f}; "
            "submit it with --mem=0, which asks for all of a node's"
        )
    if _node_count() > 1 and not network.own_name_is_reachable():
        node.cautions.append(
            f"its name does not resolve to an address that other nodes can reach, so gloo uses the interface "
            f"{os.environ.get('GLOO_SOCKET_IFNAME')}; set GLOO_SOCKET_IFNAME to choose another"
        )
    return node


def version_differences(nodes: list[Node]) -> Iterator[str]:
    for package in dict.fromkeys(package for node in nodes for package in node.versions):
        holders = defaultdict(list)
        for node in nodes:
            holders[node.versions.get(package, "none")].append(node.name)
        if len(holders) > 1:
            found = "; ".join(f"{version} on {', '.join(names)}" for version, names in holders.items())
            yield f"{package} differs between nodes ({found}); run every node from one environment or image"


def _node_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _missing_build_tools() -> Iterator[str]:
    """Triton compiles a small C module before its first kernel."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        yield "Triton needs a C compiler, and there is none; install gcc, or name one in CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Triton needs Python's headers, and Python.h is missing; install python3.12-dev"
