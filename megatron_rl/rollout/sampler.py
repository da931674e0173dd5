"""Samples one step or one evaluation. For a step, that includes replacing tied groups and aborting the surplus."""

import asyncio
import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.data.batch import Batch, UsedPrompts
from megatron_rl.data.trajectory import Turn, is_tied
from megatron_rl.rollout.batch_report import make_batch
from megatron_rl.rollout.groups import Group, GroupPlayer
from megatron_rl.rollout.prompt_order import PromptOrder
from megatron_rl.tasks.task import Task


class SampledStep(NamedTuple):
    batch: Batch
    first_turns: dict[str, list[Turn]]  # of every episode that was played, by the server that sampled them
    positions: list[int]  # of all the prompts that it has started, even those that it aborted


class Sampler:
    def __init__(self, groups: GroupPlayer, task: Task, used: UsedPrompts) -> None:
        self.groups, self.config, self.chat, self.task = groups, groups.player.config, groups.player.chat, task
        self.order = PromptOrder(used)

    def first_positions(self) -> list[int]:
        """For the next step to begin with."""
        rollout = self.config.rollout
        surplus = math.ceil(round(rollout.prompts_per_step * rollout.oversample, 6))
        return self.order.take(rollout.prompts_per_step + surplus)

    async def sample_step(self, positions: list[int]) -> SampledStep:
        ended, positions = await self._play_until_full(positions)
        played = [ended[position] for position in sorted(ended)]
        batch = self._batch(self._choose(ended), played)
        if self.config.rollout.drop_tied_groups:
            batch.sampling_metrics |= {
                "rollout/dropped_groups": len(played) - self.config.rollout.prompts_per_step,
                "reward/mean_sampled": fmean(each.reward for group in played for each in group.trajectories),
            }
        if self.config.rollout.oversample:
            batch.sampling_metrics["rollout/aborted_groups"] = len(positions) - len(played)
        first_turns: dict[str, list[Turn]] = defaultdict(list)
        for episode in (episode for group in played for episode in group.episodes):
            first_turns[episode.first_server] += episode.trajectory.turns[:1]
        return SampledStep(batch, first_turns, positions)

    async def sample_evaluation(self) -> Batch:
        prompts, settings = self.task.eval, self.config.eval
        assert prompts is not None
        rows = range(len(prompts))[: settings.max_prompts]
        played = await asyncio.gather(*(self.groups.play(prompts, row, f"eval{row}", settings) for row in rows))
        return self._batch(played, played)

    async def _play_until_full(self, first: list[int]) -> tuple[dict[int, Group], list[int]]:
        """Returns the groups that have ended, by position, and every position that was started.

        A tied group is replaced as soon as it ends. Timing decides which prompts that takes only with oversampling, or
        while other steps take prompts too.
        """
        rollout, started, ended, useful = self.config.rollout, [], {}, 0
        most = max(rollout.prompts_per_step * rollout.max_sampling_rounds, len(first))
        running: dict[asyncio.Task[Group], int] = {}
        finished: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()

        def start(positions: list[int]) -> None:
            started.extend(positions)
            for position in positions:
                running[task := asyncio.create_task(self._play(position))] = position
                task.add_done_callback(finished.put_nowait)

        try:
            start(first)
            while running and useful < rollout.prompts_per_step:
                task = await finished.get()
                group = ended[running.pop(task)] = task.result()
                if self._is_useful(group):
                    useful += 1
                elif rollout.drop_tied_groups and len(started) < most:
                    start(self.order.take(1))
        finally:
            for task in running:
                task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self.groups.player.fleet.finish_aborts()
        return ended, started

    async def _play(self, position: int) -> Group:
        config, prompts = self.config, self.task.train
        row = prompts.index_at(position, config.run.seed, config.data.shuffle)
        return await self.groups.play(prompts, row, f"p{position}", config.rollout)

    def _choose(self, ended: dict[int, Group]) -> list[Group]:
        """Tied groups fill the places for which nothing better was found."""
        groups = [ended[position] for position in sorted(ended) if ended[position].trajectories]
        return sorted(groups, key=lambda group: not self._is_useful(group))[: self.config.rollout.prompts_per_step]

    def _is_useful(self, group: Group) -> bool:
        return self._teaches(group) if self.config.rollout.drop_tied_groups else bool(group.trajectories)

    def _teaches(self, group: Group) -> bool:
        algorithm, trajectories = self.config.algorithm, group.trajectories
        if algorithm.advantage != "trloo" or not trajectories:
            return not is_tied(trajectories)
        rewards = [[turn.reward for turn in member.turns] for member in trajectories]  # equal totals may differ by turn
        return any(map(any, group_advantages("trloo", rewards, algorithm.gamma)))

    def _batch(self, kept: list[Group], played: list[Group]) -> Batch:
        return make_batch(kept, played, self.chat, self.config.reward.max_failure_rate)
