"""The running code that scores episodes: a pool of workers for each reward, and the environment or the agents."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from megatron_rl.config.schema import Config, RewardConfig
from megatron_rl.episodes.agents.play import Agents
from megatron_rl.episodes.environment import play_environment
from megatron_rl.episodes.recorder import Play
from megatron_rl.layout.workers import episodes_per_step
from megatron_rl.prompts.mixture import Part, Pick
from megatron_rl.rewards.environments import environment_class
from megatron_rl.rewards.pool import RewardEnvironment, RewardPool


class Scoring:
    def __init__(self, config: Config, parts: list[Part]) -> None:
        self.settings = config.environment
        rewards = {repr(part.reward): part.reward for part in parts if part.reward}
        self.pools = {key: RewardPool(reward, episodes_per_step(config)) for key, reward in rewards.items()}
        self.group_pool = None
        if config.reward.group_fn:
            self.group_pool = RewardPool(config.reward, config.rollout.prompts_per_step, for_groups=True)
        self.environment = environment_class(self.settings) if self.settings.name else None
        self.agents = Agents(config) if self.settings.agent else None
        self.in_progress: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        await asyncio.gather(*(pool.start() for pool in (*self._all_pools, self.agents) if pool))

    def scores_each_episode(self, part: Part) -> bool:
        """Otherwise only `reward.group_fn` gives this file's episodes a score."""
        return bool(part.reward or self.environment or self.agents)

    def scores(self, reward: RewardConfig | None) -> bool:
        """Whether a source with this reward of its own gets any score. Otherwise it has only a teacher."""
        return bool(reward or self.environment or self.agents or self.group_pool)

    def play_for(self, pick: Pick) -> Play:
        """What plays one episode of this row."""
        part = pick.part
        problem = pick.problem
        if self.agents and not part.reward:
            return partial(self.agents.play, problem)
        tools = part.prompts.tools(problem.row)
        if (cls := self.environment) and not part.reward:
            limit = self.settings.timeout_seconds
            return partial(play_environment, lambda: cls(pick.problem, **self.settings.args), limit, tools)
        # A reward keeps its own time limit, which leaves out the wait for a free worker.
        environment = RewardEnvironment(
            problem, self.pools.get(repr(part.reward)), part.prompts.answer_key(problem.row)
        )
        return partial(play_environment, lambda: environment, None, tools)

    def begin[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Work that may outlast its step. `close` cancels it, so that its environments are closed too."""
        task = asyncio.create_task(work)
        self.in_progress.add(task)
        task.add_done_callback(self.in_progress.discard)
        return task

    async def close(self) -> None:
        for task in self.in_progress:
            task.cancel()
        await asyncio.gather(*self.in_progress, return_exceptions=True)
        for pool in self._all_pools:
            pool.close()
        if self.agents:
            await self.agents.close()

    @property
    def _all_pools(self) -> list[RewardPool]:
        return [*self.pools.values(), *filter(None, [self.group_pool])]
