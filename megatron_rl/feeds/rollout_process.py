"""The rollout process and its servers, as the trainer's ranks and `megatron-rl eval` see them.

Every rank calls every method, though only rank 0 has the process. Calls go only from here to there: when a server lacks
the weights, the process answers NeedsWeights and goes on working, while the ranks sync and then ask the same again.
"""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

from megatron_rl.feeds.feed import FeedSetup
from megatron_rl.feeds.worker_nodes import open_worker_nodes
from megatron_rl.rollout.service import NeedsWeights, RolloutService
from megatron_rl.runtime.errors import while_the_trainer_is_sound
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.workers import Method, Remote, Worker
from megatron_rl.servers.launch.job_servers import JobServers
from megatron_rl.servers.weight_client import WeightClient
from megatron_rl.sync.weight_sync import WeightSync


class RolloutProcess:
    def __init__(self, setup: FeedSetup, servers: JobServers, service: type[RolloutService] = RolloutService) -> None:
        """Returns while the servers load. Without a task they can be synced and probed, but sample no steps."""
        config = setup.config
        self.world = setup.world
        self.servers = servers
        self.worker: Worker[RolloutService] | None = None
        self.nodes = open_worker_nodes(self.world, config, servers.admin_key)
        client = None
        if self.world.is_leader:
            file = Path(config.run.dir, "logs/rollout.log")
            worker = self.worker = Worker(service, f"the rollout process (see {file})", file)
            arguments = (config, setup.model_folder, servers.targets, servers.admin_key, servers.teachers)
            self.starts: list[Future[Any]] = [worker.call(RolloutService.start_servers, *arguments)]
            if setup.task:
                self.starts.append(
                    worker.call(RolloutService.start_sampling, setup.task, setup.used_prompts, self.nodes.hosts)
                )
            worker.call(RolloutService.watch_event_loop, config.run.timeout_seconds + 60)
            client = Remote.here(WeightClient(config, servers.admin_key, worker.part(RolloutService.get_pauses)))
        self.service = LeadersWorker(self.world, self.worker)
        self.pauses = self.service.part(RolloutService.get_pauses)
        self.weight_client = LeadersWorker(self.world, client)

    def wait_until_started(self) -> dict[str, str]:
        """Returns the reason for each server that the job begins without."""
        results = self.world.on_leader(lambda: [start.result() for start in self.starts])
        return self.world.broadcast(results[0] if self.world.is_leader else None)

    def sample[**P, T](
        self,
        weights: WeightSync,
        while_waiting: Callable[[], None],
        method: Method[RolloutService, P, T | NeedsWeights],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T | None:
        """Rank 0 gets what `method` returns. A server that lacks the weights meanwhile is given them."""
        while True:
            with while_the_trainer_is_sound():
                answer = self.service.ask_and_meanwhile(while_waiting, method, *args, **kwargs)
            if not self.world.any(isinstance(answer, NeedsWeights)):
                return cast("T | None", answer)
            weights.sync(weights.version, only_stale=True)

    def close(self) -> None:
        self.service.ask(RolloutService.close)
        self.kill()

    def kill(self) -> None:
        """Unlike `close`, this waits for no other rank."""
        if self.worker:
            self.worker.kill()
        if self.nodes.listener:
            self.nodes.listener.close()
        if self.servers.keeper:
            self.servers.keeper.close()
