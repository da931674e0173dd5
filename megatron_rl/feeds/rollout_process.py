"""Starts and ends the rollout process and its servers, as the trainer's ranks see them."""

import logging
from pathlib import Path

from megatron_rl.config.schema import Config
from megatron_rl.data.batch import UsedPrompts
from megatron_rl.prompts.task import Task
from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime.errors import counted
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.workers import Worker
from megatron_rl.runtime.world import World
from megatron_rl.servers.launch.job_servers import JobServers

log = logging.getLogger("megatron_rl")


def start_rollout_worker(logs: Path) -> Worker[RolloutService]:
    file = logs / "rollout.log"
    return Worker(RolloutService, f"the rollout process (see {file})", file)


class RolloutProcess:
    """Every rank calls every method, though only rank 0 has the process."""

    def __init__(
        self, world: World, config: Config, folder: Path, plan: JobServers, task: Task | None, used: UsedPrompts
    ) -> None:
        """Returns while the servers load. Without a task they can be synced and probed, but sample no steps."""
        self.world = world
        self.config = config
        self.plan = plan
        self.worker: Worker[RolloutService] | None = None
        if world.is_leader:
            logs = Path(config.run.dir, "logs")
            where = "attaching to" if config.rollout.servers else "starting colocated" if plan.colocated else "starting"
            log.info(f"{where} SGLang: {counted(len(plan.targets), 'server')}; logs are in {logs}")
            self.worker = start_rollout_worker(logs)
            self.fleet = self.worker.call(
                RolloutService.start_servers, config, folder, plan.targets, plan.admin_key, plan.teachers
            )
            self.sampler = self.worker.call(RolloutService.start_sampling, task, used) if task else None
            self.worker.call(RolloutService.watch_event_loop, config.run.timeout_seconds + 60)
        self.service = LeadersWorker(world, self.worker)
        self.receiver = self.service.part(RolloutService.weight_receiver)

    def wait_until_started(self) -> dict[str, str]:
        """Returns the reason for each server that the job begins without."""
        self.world.on_leader(lambda: [call.result() for call in (self.fleet, self.sampler) if call])
        return self.world.broadcast(self.fleet.result() if self.world.is_leader else None)

    def close(self) -> None:
        self.service.ask(RolloutService.close)
        self.kill()

    def kill(self) -> None:
        """Unlike `close`, this waits for no other rank."""
        if self.worker:
            self.worker.kill()
        if self.plan.keeper:
            self.plan.keeper.close()
