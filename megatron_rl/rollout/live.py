"""Trajectories from SGLang servers, as the trainer's ranks see them."""

import logging
import math
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from megatron_rl.config.cuda_settings import allocate_shareably
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Batch
from megatron_rl.planning.checks import colocation_conflicts
from megatron_rl.planning.cluster import COLOCATION_ACROSS_NODES
from megatron_rl.planning.layout import place_servers
from megatron_rl.policy.update import logprob_gaps
from megatron_rl.rollout.source import Source
from megatron_rl.runtime.errors import InputError, RolloutFailed, RunError
from megatron_rl.runtime.workers import Worker
from megatron_rl.runtime.world import World
from megatron_rl.servers.server_process import ServerLaunch
from megatron_rl.servers.server_python import require_same_nccl
from megatron_rl.sync.weight_sender import WeightSender
from megatron_rl.tasks.task import Task

if TYPE_CHECKING:
    from megatron_rl.policy.engine import Engine

log = logging.getLogger("megatron_rl")


class LiveRollouts(Source):
    def __init__(self, world: World, config: Config, folder: Path, task: Task | None, prompts_taken: int) -> None:
        """Starts the servers, and returns while they load. Only rank 0 has the task."""
        self.world, self.config, self.worker = world, config, None
        self.version, self.servers_asleep = 0, False
        colocated, targets = world.on_leader(lambda: _plan_servers(world, config, folder)) or (False, [])
        self.colocated: bool = world.broadcast(colocated)
        if self.colocated and world.device.type == "cuda":
            allocate_shareably()
        if world.is_leader:
            logs = Path(config.run.dir, "logs")
            where = "attaching to" if config.rollout.servers else "starting colocated" if self.colocated else "starting"
            log.info(f"{where} SGLang: {len(targets)} server{'s' * (len(targets) > 1)}; logs are in {logs}")
            with (logs / "rollout.log").open("ab") as output:
                self.worker = Worker("megatron_rl.rollout.service", f"the rollout process (see {output.name})", output)
            self.starting = [self.worker.call("start_servers", config, folder, targets)]
            if task:
                self.starting.append(self.worker.call("start_sampling", task, prompts_taken))
            self.worker.call("watch_event_loop", config.run.timeout_seconds + 60)
        if self.colocated:  # servers size their cache from the memory that is free, so they go first
            self.wait_until_started()
            self._release_servers()

    def wait_until_started(self) -> None:
        self.world.on_leader(lambda: [call.result() for call in self.starting])

    def connect(self, engine: "Engine") -> None:
        self.wait_until_started()
        self.engine, self.sender = engine, WeightSender(engine, self.config, self.worker, self.colocated)

    def collect(self, step: int) -> Batch | None:
        batch = self._sample("collect", step)
        self.hand_devices_to_trainer()
        # Before the update, and whatever the rewards: turns without a gradient are never scored there.
        samples = self.world.broadcast(batch.turns_by_server if batch else None)
        for server, gap in logprob_gaps(self.engine, samples).items():
            self._require_same_model(step, gap, server)
        return batch

    def evaluate(self, step: int) -> Batch | None:
        return self._sample("evaluate")

    def sync(self, version: int) -> None:
        self.version, self.servers_asleep = version, False  # first, since even a failed sync parks the trainer
        self.sender.sync(version)

    def fresh_gap(self) -> float:
        """The worst server's logprob gap on a few tokens sampled now."""
        probes = self.world.broadcast(self._sample("probe"))
        self.hand_devices_to_trainer()
        return max(logprob_gaps(self.engine, probes).values(), default=math.inf)

    def verify(self, step: int, gap: float, staleness: float) -> None:
        if not staleness:  # otherwise the lag can explain any gap
            self._require_same_model(step, gap)

    def hand_devices_to_trainer(self) -> None:
        if self.colocated and not self.servers_asleep:
            self._release_servers()
            self.engine.onload()

    def close(self) -> None:
        self.world.on_leader(lambda: self._call("close"))
        if self.worker:
            self.worker.kill()
            shutil.rmtree(self.sender.folder, ignore_errors=True)

    def _call(self, *arguments: Any) -> Any:
        assert self.worker
        return self.worker.call(*arguments).result()

    def _release_servers(self) -> None:
        self.world.on_leader(lambda: self._call("weights", "release_memory"))
        self.servers_asleep = True

    def _sample(self, *arguments: Any) -> Any:
        def ask() -> Any:
            try:
                return self._call(*arguments)
            except RunError as error:
                return error if isinstance(error, RolloutFailed) else RolloutFailed(str(error))

        if self.servers_asleep:
            self.sync(self.version)
        while True:
            result = self.world.on_leader(ask)
            if self.world.any(isinstance(result, RolloutFailed)):
                raise self.world.broadcast(result)
            if self.world.any(result is not None):
                return result
            self.sync(self.version)  # a server has come back

    def _require_same_model(self, step: int, gap: float, server: str | None = None) -> None:
        if not gap <= (limit := self.config.logprob_gap_limit):
            kind = RolloutFailed if server else RunError  # a server is judged before the update, so that can be saved
            raise kind(
                f"the trainer and {server or 'the samplers'} hold different models: "
                f"the logprob gap is {gap:.3g} at step {step}, over the "
                f"limit of {limit:g}. Check that the servers run the architecture and config of model.path in "
                f"{self.config.model.dtype}, unquantised, and that nothing else updates them. SGLang ignores weight "
                "names that it does not know. If the gap is expected, raise rollout.max_logprob_gap"
            )


def _plan_servers(world: World, config: Config, folder: Path) -> tuple[bool, list[str | ServerLaunch]]:
    if config.rollout.servers:
        return False, list(config.rollout.servers)
    on_gpu, local_ranks = world.device.type == "cuda", int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    colocated, placement = place_servers(config, torch.cuda.device_count() if on_gpu else 0, local_ranks)
    if colocated and world.size > local_ranks:
        raise InputError(f"rollout.colocate: {COLOCATION_ACROSS_NODES}")
    if colocated and (findings := list(colocation_conflicts(config))):
        raise InputError("\n".join(f"{keys}: {message}" for keys, message in findings))
    logs = Path(config.run.dir, "logs")
    launches = [
        ServerLaunch(config, folder, on_gpu, devices, logs / f"server-{index}.log", colocated)
        for index, devices in enumerate(placement)
    ]
    if (python := launches[0].python) and not colocated and config.sync.method == "broadcast":
        require_same_nccl("the Python of server.command", python.nccl)  # now, not after the servers have loaded
    return colocated, list(launches)
