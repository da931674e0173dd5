"""The running code that scores episodes: a pool of workers for each reward, and the environment or the agents."""

import asyncio
from functools import partial

from megatron_rl.config.schema import Config
from megatron_rl.planning.workers import episodes_per_step
from megatron_rl.rollout.agents.episode import Agents
from megatron_rl.rollout.environment_episode import play_environment
from megatron_rl.rollout.recorder import Play
from megatron_rl.tasks.judges import environment_class
from megatron_rl.tasks.mixture import Part, Pick
from megatron_rl.tasks.reward_pool import RewardEnvironment, RewardPool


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

    async def start(self) -> None:
        await asyncio.gather(*(pool.start() for pool in (*self._all_pools, self.agents) if pool))

    def scores_each_episode(self, part: Part) -> bool:
        """Otherwise only `reward.group_fn` gives this file's episodes a score."""
        return bool(part.reward or self.environment or self.agents)

    def play_for(self, pick: Pick) -> Play:
        """What plays one episode of this row."""
        part, problem = pick.part, pick.problem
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

    async def close(self) -> None:
        for pool in self._all_pools:
            pool.close()
        if self.agents:
            await self.agents.close()

    @property
    def _all_pools(self) -> list[RewardPool]:
        return [*self.pools.values(), *filter(None, [self.group_pool])]
