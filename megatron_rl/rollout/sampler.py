"""Samples one step or one evaluation. For a step, that includes replacing tied groups and aborting the surplus."""

import asyncio
import logging
import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.data.batch import Batch, Evaluation, UsedPrompts
from megatron_rl.data.trajectory import Turn
from megatron_rl.episodes.group import Group, GroupPlayer
from megatron_rl.episodes.recorder import EpisodeRecorder
from megatron_rl.episodes.scores import NamedParts, all_tie
from megatron_rl.prompts.held_out import HeldOutProblem
from megatron_rl.prompts.mixture import Pick
from megatron_rl.prompts.order import PromptOrder
from megatron_rl.prompts.screening import PromptScreen
from megatron_rl.prompts.sources import fits
from megatron_rl.prompts.task import Task
from megatron_rl.rollout.batch_report import make_batch, metrics_by_source
from megatron_rl.rollout.evaluation import make_evaluation
from megatron_rl.rollout.flat_reward import diagnose
from megatron_rl.rollout.surplus import RunningGroup, SurplusWatch, abort

log = logging.getLogger("megatron_rl")


class SampledStep(NamedTuple):
    batch: Batch
    first_turns: dict[str, list[Turn]]  # of every episode that was played, by the server that sampled them
    positions: list[int]  # of all the prompts that it has started, even those that it aborted


class Sampler:
    def __init__(self, groups: GroupPlayer, task: Task, used: UsedPrompts, screen: PromptScreen) -> None:
        self.groups = groups
        self.config = groups.player.config
        self.chat = groups.player.chat
        self.task = task
        self.screen = screen
        self.order = PromptOrder(used, task.train, self._is_usable)
        self.named_parts = {for_training: NamedParts(self.config, for_training) for for_training in (True, False)}
        self.has_diagnosed = False
        parts = task.train.parts if task.train else []
        self.has_rewards = bool(groups.scoring.group_pool) or all(map(groups.scoring.scores_each_episode, parts))
        self.surplus = SurplusWatch(self.config.reward.max_failure_rate)

    def first_positions(self) -> list[int]:
        """For the next step to begin with."""
        rollout = self.config.rollout
        surplus = math.ceil(round(rollout.prompts_per_step * rollout.oversample, 6))
        return self.order.take(rollout.prompts_per_step + surplus)

    async def sample_step(self, positions: list[int]) -> SampledStep:
        ended, positions = await self._play_until_full(positions)
        places = self.order.places
        played = [ended[position] for position in sorted(ended, key=lambda position: places[position].number)]
        batch = make_batch(self._choose(played), played, self.chat, self.config)
        self._require_named_parts(played, for_training=True)
        if not self.has_diagnosed and self.has_rewards:
            batch.diagnosis = diagnose(played, self.config)
            self.has_diagnosed = batch.diagnosis is not None
        assert self.task.train
        batch.sampling_metrics["rollout/epoch"] = self.order.reached(positions) / len(self.task.train)
        missed = [self._pick(other) for position in positions for other in places[position].instead_of]
        unanswered = sum(pick.lacks_answer for pick in missed)
        batch.sampling_metrics["rollout/skipped_episodes"] += unanswered * self.config.rollout.samples_per_prompt
        if len(self.task.train.names) > 1:
            batch.sampling_metrics |= metrics_by_source(played)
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

    async def sample_evaluation(self) -> Evaluation:
        assert self.task.eval
        played = await asyncio.gather(*map(self._play_held_out, self.task.held_out))
        evaluation = make_evaluation(played, self.config, self.task.eval.names)
        self._require_named_parts(played, for_training=False)
        return evaluation

    async def _play_held_out(self, problem: HeldOutProblem) -> Group:
        settings = self.config.eval
        changes: dict[str, float] = {"samples_per_prompt": max(settings.samples_per_prompt, len(problem.copies))}
        if settings.samples_per_prompt == 1 and "temperature" not in settings.model_fields_set:
            # Greedy copies would all be the same. A stray one is no reason to sample its whole source.
            if problem.in_repeated_source:
                changes["temperature"] = self.config.rollout.temperature
            else:
                changes["samples_per_prompt"] = 1
        recorders = self.groups.recorders(f"eval{problem.index}", settings.changed(changes))
        return await self.groups.play(problem.copies, recorders, is_overlong=not fits(self.screen, problem.copies[0]))

    async def _play_until_full(self, first: list[int]) -> tuple[dict[int, Group], list[int]]:
        """Returns the groups that have ended, by position, and every position that was started.

        A tied group is replaced as soon as it ends. Timing decides which prompts that takes only with oversampling, or
        while other steps take prompts too.
        """
        rollout = self.config.rollout
        most = max(rollout.prompts_per_step * rollout.max_sampling_rounds, len(first))
        useful = 0
        ended: dict[int, Group] = {}
        running: dict[asyncio.Task[Group], RunningGroup] = {}
        finished: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()

        def start(positions: list[int]) -> None:
            for group in map(self._start, positions):
                running[group.task] = group
                group.task.add_done_callback(finished.put_nowait)

        try:
            start(first)
            while running and useful < rollout.prompts_per_step:
                task = await finished.get()
                position = running.pop(task).position
                ended[position] = task.result()
                if self._is_useful(ended[position]):
                    useful += 1
                elif rollout.drop_tied_groups and len(ended) + len(running) < most:
                    start(self.order.take(1))
            await abort(list(running.values()))
        except BaseException:
            for task in running:
                task.cancel()
            raise
        await self.groups.player.fleet.finish_aborts()
        self.surplus.add(list(ended.values()), list(running.values()))
        return ended, [*ended, *(group.position for group in running.values())]

    def _start(self, position: int) -> RunningGroup:
        recorders = self._recorders(position)
        task = self.groups.scoring.begin(self._play(position, recorders))
        return RunningGroup(position, self._pick(position), recorders, task)

    async def _play(self, position: int, recorders: list[EpisodeRecorder] | None = None) -> Group:
        return await self.groups.play([self._pick(position)], recorders or self._recorders(position))

    def _recorders(self, position: int) -> list[EpisodeRecorder]:
        return self.groups.recorders(f"p{position}", self.config.rollout)

    def _pick(self, position: int) -> Pick:
        assert self.task.train
        return self.task.train.at(position, self.config.run.seed, self.config.data.shuffle)

    def _is_usable(self, position: int) -> bool:
        """Without weights a row that lacks its answer keeps its place, so that an epoch is one pass over the rows."""
        assert self.task.train
        pick = self._pick(position)
        return not (self.task.train.weights and pick.lacks_answer) and fits(self.screen, pick)

    def _choose(self, played: list[Group]) -> list[Group]:
        """Tied groups fill the places for which nothing better was found."""
        groups = [group for group in played if group.trajectories]
        return sorted(groups, key=lambda group: not self._is_useful(group))[: self.config.rollout.prompts_per_step]

    def _is_useful(self, group: Group) -> bool:
        return self._teaches(group) if self.config.rollout.drop_tied_groups else bool(group.trajectories)

    def _teaches(self, group: Group) -> bool:
        algorithm = self.config.algorithm
        trajectories = group.trajectories
        # A tie_key asks for a filter whatever else a group may teach, but it needs a score to filter by.
        is_filtered = self.config.rollout.tie_key is not None and self.groups.scoring.scores(group.reward)
        if (algorithm.learns_from_ties or algorithm.distillation.teacher) and not is_filtered:
            return bool(trajectories)
        if algorithm.advantage != "trloo" or self.config.tie_key != "reward" or not trajectories:
            return not all_tie(group.scored, self.config.tie_key)
        rewards = [[turn.reward for turn in member.turns] for member in trajectories]  # equal totals may differ by turn
        return any(map(any, group_advantages("trloo", rewards, algorithm.gamma)))

    def _require_named_parts(self, played: list[Group], for_training: bool) -> None:
        for warning in self.named_parts[for_training].require(
            [episode for group in played for episode in group.scored]
        ):
            log.warning(warning)
