"""Samples one step or one evaluation. For a step, that includes replacing the groups whose rewards tie."""

import asyncio
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.data.batch import Batch
from megatron_rl.data.trajectory import Turn, is_tied
from megatron_rl.rollout.batch_report import make_batch
from megatron_rl.rollout.groups import Group, GroupPlayer
from megatron_rl.tasks.task import Task


class SampledStep(NamedTuple):
    batch: Batch
    first_turns: dict[str, list[Turn]]  # of every episode that was played, by the server that sampled them


class Sampler:
    def __init__(self, groups: GroupPlayer, task: Task, prompts_taken: int) -> None:
        self.groups, self.config, self.chat, self.task = groups, groups.player.config, groups.player.chat, task
        self.prompts_taken = prompts_taken

    def take_prompts(self, count: int) -> range:
        """The next positions in the run's order of prompts, which goes on through the epochs."""
        self.prompts_taken += count
        return range(self.prompts_taken - count, self.prompts_taken)

    async def sample_step(self, positions: range) -> SampledStep:
        played = await self._play(positions)
        if self.config.rollout.drop_tied_groups:
            played += await self._play_replacements(played)
            batch = self._batch_without_ties(played, wanted=len(positions))
        else:
            batch = self._batch(played, played)
        first_turns: dict[str, list[Turn]] = defaultdict(list)
        for episode in (episode for group in played for episode in group.episodes):
            first_turns[episode.first_server] += episode.trajectory.turns[:1]
        return SampledStep(batch, first_turns)

    async def sample_evaluation(self) -> Batch:
        prompts, settings = self.task.eval, self.config.eval
        assert prompts is not None
        rows = range(len(prompts))[: settings.max_prompts]
        played = await asyncio.gather(*(self.groups.play(prompts, row, f"eval{row}", settings) for row in rows))
        return self._batch(played, played)

    async def _play(self, positions: range) -> list[Group]:
        config, prompts, plays = self.config, self.task.train, []
        for position in positions:
            row = prompts.index_at(position, config.run.seed, config.data.shuffle)
            plays.append(self.groups.play(prompts, row, f"p{position}", config.rollout))
        return await asyncio.gather(*plays)

    async def _play_replacements(self, latest: list[Group]) -> list[Group]:
        """Each further round plays one new prompt for every group of the round before that teaches nothing."""
        replacements: list[Group] = []
        for _ in range(self.config.rollout.max_sampling_rounds - 1):
            missing = sum(not self._teaches(group) for group in latest)
            if not missing:
                break
            latest = await self._play(self.take_prompts(missing))
            replacements += latest
        return replacements

    def _batch_without_ties(self, played: list[Group], wanted: int) -> Batch:
        """Tied groups fill the places for which the rounds found nothing better."""
        useful = [group for group in played if self._teaches(group)]
        tied = [group for group in played if group.trajectories and not self._teaches(group)]
        batch = self._batch((useful + tied)[:wanted], played)
        batch.sampling_metrics |= {
            "rollout/dropped_groups": len(played) - wanted,
            "reward/mean_sampled": fmean(trajectory.reward for group in played for trajectory in group.trajectories),
        }
        return batch

    def _teaches(self, group: Group) -> bool:
        algorithm, trajectories = self.config.algorithm, group.trajectories
        if algorithm.advantage != "trloo" or not trajectories:
            return not is_tied(trajectories)
        rewards = [[turn.reward for turn in member.turns] for member in trajectories]  # equal totals may differ by turn
        return any(map(any, group_advantages("trloo", rewards, algorithm.gamma)))

    def _batch(self, kept: list[Group], played: list[Group]) -> Batch:
        return make_batch(kept, played, self.chat, self.config.reward.max_failure_rate)
