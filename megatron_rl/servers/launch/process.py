"""Starts and stops one SGLang server."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_rl.config.schema import Config
from megatron_rl.config.server_flags import attention_replicas
from megatron_rl.layout.ranks import COLOCATED_MEMORY_FRACTION
from megatron_rl.planning.cluster import NO_FLOAT32_ON_GPU, lacks_gpu_attention
from megatron_rl.runtime.child_process import ChildProcess
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.network import LOOPBACK, free_port, host_and_port
from megatron_rl.runtime.threads import in_thread
from megatron_rl.servers.launch.interpreter import ServerPython, server_python
from megatron_rl.servers.launch.key_file import needs_key, remove_once_read, scratch_file, with_key_file
from megatron_rl.servers.launch.served_model import ServedModel
from megatron_rl.servers.launch.variables import server_environment
from megatron_rl.servers.route_replies import RETURN_ROUTES_FLAG

# SGLang does not report its NCCL version, but /server_info repeats the name that its first weights were given.
NCCL_LABEL = "as-loaded-with-nccl-"


def reported_nccl(server_info: dict[str, Any]) -> str | None:
    """The NCCL version of a server that megatron-rl started on GPUs, from its /server_info."""
    label = str(server_info.get("weight_version"))
    return label.removeprefix(NCCL_LABEL) if label.startswith(NCCL_LABEL) else None


# SGLang's ranks meet at the first of these ports, and under data-parallel attention it takes some that follow.
MEETING_PORTS = 16
# SGLang's watchdog takes a pause that keeps the cache for a hang, and ends the server. Our own checks find real hangs.
WATCHDOG_SECONDS = 7 * 24 * 3600


@dataclass
class ServerLaunch:
    """A server, or this node's part of one that spans nodes."""

    config: Config
    model: ServedModel
    on_gpu: bool
    devices: range
    log_file: Path
    colocated: bool = False
    host: str = LOOPBACK
    port: int | None = None  # by default a free one at each start
    ranks: tuple[int, ...] = ()  # when colocated, the trainer's rank on the device of each of the server's ranks
    nodes: int = 1
    node_rank: int = 0
    meeting: str | None = None  # host:port on the first node, by default a free one at each start
    peers: tuple[str, ...] = ()  # the addresses of the server's other nodes
    has_remote_senders: bool = False  # whether weights may be broadcast to it from another node
    python: ServerPython | None = field(init=False, default=None)  # asked only for a server on GPUs

    def __post_init__(self) -> None:
        if self.on_gpu and lacks_gpu_attention(self.config):
            raise InputError(f"model.dtype: {NO_FLOAT32_ON_GPU}")
        if self.on_gpu:
            self.python = server_python(tuple(self.config.server.command or ()))

    async def start(self, admin_key: str) -> "ServerProcess":
        return ServerProcess(self, admin_key)

    def command(self, port: int, meeting: str | None = None) -> list[str]:
        config = self.config
        module = "sglang.launch_server" if self.on_gpu else "megatron_rl_patches.sglang_cpu"
        flags = {
            "--model-path": self.model.folder,
            "--host": self.host,
            "--port": port,
            "--tp-size": len(self.devices) * self.nodes,
            "--dtype": config.model.dtype,
            "--log-level-http": "warning",
            "--watchdog-timeout": WATCHDOG_SECONDS,
        }
        if meeting:
            flags |= {"--dist-init-addr": meeting, "--nnodes": self.nodes, "--node-rank": self.node_rank}
        if self.on_gpu:  # by index, not by visibility: CUDA IPC handles name a device by its index
            flags["--base-gpu-id"] = self.devices[0]
        if self.python and self.python.nccl:
            flags["--weight-version"] = NCCL_LABEL + self.python.nccl
        switches = ["--skip-tokenizer-init", *self.model.flags]
        if self.on_gpu and self.colocated:
            flags["--mem-fraction-static"] = COLOCATED_MEMORY_FRACTION
            switches.append("--enable-memory-saver")
        if attention_replicas(config.server.args) == 1:  # SGLang takes no adapter with data-parallel attention
            switches += self.model.adapter_flags(config, self.on_gpu, len(self.devices) * self.nodes, self.colocated)
        if config.algorithm.replay_routes:
            switches.append(RETURN_ROUTES_FLAG)
        own = [str(part) for pair in flags.items() for part in pair] + switches
        return [*(config.server.command or [sys.executable, "-m", module]), *own, *map(str, config.server.args)]


class ServerProcess(ChildProcess):
    def __init__(self, launch: ServerLaunch, admin_key: str) -> None:
        port = launch.port or free_port(launch.host)
        self.url = f"http://{host_and_port(launch.host, port)}"
        self.meeting = launch.meeting
        if not self.meeting and (launch.nodes > 1 or attention_replicas(launch.config.server.args) > 1):
            host = launch.host if launch.nodes > 1 else LOOPBACK  # these ports take pickles, and ask for no key
            self.meeting = host_and_port(host, free_port(host, MEETING_PORTS))
        command = launch.command(port, self.meeting)
        self.log_file = launch.log_file
        grace_seconds = 5 if launch.config.server.command else 0  # a container runtime must pass the signal on
        store_file = scratch_file(".store")
        key_file = scratch_file(".yaml")
        environment = server_environment(launch, admin_key, store_file)
        with launch.log_file.open("ab") as log:
            if needs_key(launch.host):
                command = with_key_file(command, launch.config.server.args, key_file, admin_key)
            try:
                super().__init__(
                    command, environment, log, grace_seconds=grace_seconds, scratch_files=[store_file, key_file]
                )
            except OSError as error:
                raise RunError(f"cannot run {command[0]}: {error.strerror}; check server.command") from None
        if key_file.exists():
            in_thread(lambda: remove_once_read(key_file, launch.host, port))

    async def end(self) -> None:
        with ThreadPoolExecutor(1) as own_thread:  # environments may have filled the shared ones
            await asyncio.wrap_future(own_thread.submit(self.stop))
