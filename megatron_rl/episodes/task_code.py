"""The user's code as it runs: a pool of workers for each reward, and the environment or the agents."""

import asyncio
import pickle
from collections.abc import Sequence

from megatron_rl.config.schema import Config
from megatron_rl.episodes.agents.play import Agents
from megatron_rl.episodes.environments import GuardedEnvironment, play_environment
from megatron_rl.episodes.recorder import EpisodeRecorder
from megatron_rl.layout.workers import episodes_per_step
from megatron_rl.prompts.mixture import Part
from megatron_rl.rewards.environments import environment_class
from megatron_rl.rewards.pool import RewardEnvironment, RewardPool
from megatron_rl.runtime.hosts import Host
from megatron_rl.runtime.threads import RunningTasks
from megatron_rl.sandbox.sandbox import closing_its_sandboxes, configure


class TaskCode:
    def __init__(self, config: Config, parts: list[Part], hosts: Sequence[Host] = ()) -> None:
        configure(config.sandbox, hosts)  # for environments, which run in this process
        rewards = {repr(part.reward): part.reward for part in parts if part.reward}
        episodes = episodes_per_step(config)
        self.pools = {key: RewardPool(reward, config.sandbox, episodes, hosts) for key, reward in rewards.items()}
        self.group_pool = None
        if config.reward.group_fn:
            groups = config.rollout.prompts_per_step
            self.group_pool = RewardPool(
                config.reward.changed({"fn": None}), config.sandbox, groups, hosts, for_groups=True
            )
        self.all_pools = [pool for pool in (*self.pools.values(), self.group_pool) if pool]
        self.environment = environment_class(config.environment) if config.environment.name else None
        self.agents = Agents(config, hosts) if config.environment.agent else None
        self.in_progress = RunningTasks()  # groups may outlast their step, and `close` must close their environments

    async def start(self) -> None:
        await asyncio.gather(*(pool.start() for pool in (*self.all_pools, self.agents) if pool))

    async def play(self, recorder: EpisodeRecorder) -> None:
        """Plays the episode that the recorder's spec describes."""
        spec = recorder.spec
        settings = spec.environment
        if self.agents and not spec.reward:
            await self.agents.play(spec.problem, recorder)
            return
        if self.environment and not spec.reward:
            cls = self.environment
            problem = pickle.loads(pickle.dumps(spec.problem))  # a copy, which the environment may change
            environment = GuardedEnvironment(lambda: cls(problem, **settings.args), settings.timeout_seconds)
        else:  # a reward keeps its own time limit, which leaves out the wait for a free worker
            pool = self.pools.get(repr(spec.reward))
            environment = GuardedEnvironment(lambda: RewardEnvironment(spec.problem, pool, spec.answer_key), None)
        with closing_its_sandboxes():
            await environment.run(play_environment(environment, recorder))

    async def close(self) -> None:
        for task in self.in_progress:
            task.cancel()
        await asyncio.gather(*self.in_progress, return_exceptions=True)
        for pool in self.all_pools:
            pool.close()
        if self.agents:
            await self.agents.close()
