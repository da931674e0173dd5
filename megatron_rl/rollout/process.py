"""Starts and ends the rollout process and its servers, as the trainer's ranks see them."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_rl.config.schema import Config
from megatron_rl.planning.checks import colocation_conflicts
from megatron_rl.planning.cluster import COLOCATION_ACROSS_NODES
from megatron_rl.planning.layout import place_servers
from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime.errors import InputError, counted
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.workers import Worker
from megatron_rl.runtime.world import World
from megatron_rl.servers.served_model import served_model
from megatron_rl.servers.server_process import ServerLaunch
from megatron_rl.servers.server_python import require_same_nccl
from megatron_rl.tasks.task import Task

log = logging.getLogger("megatron_rl")


class ServerPlan(NamedTuple):
    targets: list[str | ServerLaunch]  # a URL to attach to, or how to start a server
    colocated: bool


class RolloutProcess:
    """Every rank calls every method, though only rank 0 has the process."""

    def __init__(
        self, world: World, config: Config, folder: Path, plan: ServerPlan, task: Task | None, prompts_taken: int
    ) -> None:
        """Returns while the servers load. Without a task they can be synced and probed, but sample no steps."""
        self.world, self.config, self.colocated = world, config, plan.colocated
        self.worker: Worker[RolloutService] | None = None
        if world.is_leader:
            logs = Path(config.run.dir, "logs")
            where = "attaching to" if config.rollout.servers else "starting colocated" if self.colocated else "starting"
            log.info(f"{where} SGLang: {counted(len(plan.targets), 'server')}; logs are in {logs}")
            with (logs / "rollout.log").open("ab") as output:
                self.worker = Worker(RolloutService, f"the rollout process (see {output.name})", output)
            self.starting = [self.worker.call(RolloutService.start_servers, config, folder, plan.targets)]
            if task:
                self.starting.append(self.worker.call(RolloutService.start_sampling, task, prompts_taken))
            self.worker.call(RolloutService.watch_event_loop, config.run.timeout_seconds + 60)
        self.service = LeadersWorker(world, self.worker)
        self.receiver = self.service.part(RolloutService.weight_receiver)

    def wait_until_started(self) -> None:
        self.world.on_leader(lambda: [call.result() for call in self.starting])

    def close(self) -> None:
        self.service.ask(RolloutService.close)
        self.kill()

    def kill(self) -> None:
        """Unlike `close`, this waits for no other rank."""
        if self.worker:
            self.worker.kill()


def plan_servers(world: World, config: Config, folder: Path) -> ServerPlan:
    if config.rollout.servers:
        return ServerPlan(list(config.rollout.servers), colocated=False)
    on_gpu, local_ranks = world.device.type == "cuda", int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    colocated, placement = place_servers(config, torch.cuda.device_count() if on_gpu else 0, local_ranks)
    if colocated and world.size > local_ranks:
        raise InputError(f"rollout.colocate: {COLOCATION_ACROSS_NODES}")
    if colocated and (findings := list(colocation_conflicts(config))):
        raise InputError("\n".join(f"{keys}: {message}" for keys, message in findings))
    logs = Path(config.run.dir, "logs")
    model = served_model(folder, Path(config.run.dir), on_gpu)
    launches = [
        ServerLaunch(config, model, on_gpu, devices, logs / f"server-{index}.log", colocated)
        for index, devices in enumerate(placement)
    ]
    if (python := launches[0].python) and not colocated and config.sync.method == "broadcast":
        require_same_nccl("the Python of server.command", python.nccl)  # now, not after the servers have loaded
    return ServerPlan(list(launches), colocated)
