"""Plays all the episodes of one prompt."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from megatron_rl.config.schema import EvalConfig, RolloutConfig
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.rollout.episode import Episode, Player, derive_seed
from megatron_rl.servers.fleet import Affinity
from megatron_rl.tasks.environment import Environment, Problem
from megatron_rl.tasks.prompts import PromptSet


@dataclass
class Group:
    problem: Problem
    episodes: list[Episode]

    @property
    def trajectories(self) -> list[Trajectory]:
        """Those of the episodes that neither failed nor were skipped."""
        return [episode.trajectory for episode in self.episodes if episode.error is None and not episode.skipped]


@dataclass
class GroupPlayer:
    player: Player
    make_environment: Callable[[Problem, PromptSet], Environment]

    async def play(self, prompts: PromptSet, row: int, name: str, sampling: RolloutConfig | EvalConfig) -> Group:
        problem, samples = prompts[row], range(sampling.samples_per_prompt)
        if row in prompts.skipped:
            return Group(problem, [Episode(Trajectory(name), skipped=True) for _ in samples])

        def environment() -> Environment:
            return self.make_environment(prompts[row], prompts)  # a copy of the row, which it may change

        tools, affinity = prompts.tools(problem.row), Affinity()
        seeds = [derive_seed(self.player.config.run.seed, name, sample) for sample in samples]
        plays = [self.player.play(environment, tools, name, seed, affinity, sampling) for seed in seeds]
        return Group(problem, await asyncio.gather(*plays))
