"""The running code that scores episodes: a pool of workers for each reward, and the environment's class."""

import asyncio
from collections.abc import Callable

from megatron_rl.config.schema import Config
from megatron_rl.planning.workers import episodes_per_step
from megatron_rl.tasks.environment import Environment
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

    async def start(self) -> None:
        await asyncio.gather(*(pool.start() for pool in self._all_pools))

    def scores_each_episode(self, part: Part) -> bool:
        """Otherwise only `reward.group_fn` gives this file's episodes a score."""
        return bool(part.reward or self.environment)

    def environment_for(self, pick: Pick) -> tuple[Callable[[], Environment], float | None]:
        """What makes one, and its time limit. A reward keeps its own, which leaves out the wait for a free worker."""
        if not pick.part.reward and (cls := self.environment):
            return lambda: cls(pick.problem, **self.settings.args), self.settings.timeout_seconds
        pool, problem = self.pools.get(repr(pick.part.reward)), pick.problem
        return lambda: RewardEnvironment(problem, pool, pick.part.prompts.answer_key(problem.row)), None

    def close(self) -> None:
        for pool in self._all_pools:
            pool.close()

    @property
    def _all_pools(self) -> list[RewardPool]:
        return [*self.pools.values(), *filter(None, [self.group_pool])]
