"""Collects each step's batch: it takes prompts, replaces tied groups and aborts the surplus.

Steps are sampled ahead of the trainer as far as rollout.max_staleness allows. A prompt is used up only when its step
goes to the trainer, so a resume takes all the others again.
"""

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.chat.template import Chat
from megatron_rl.config.schema import Config, RewardConfig
from megatron_rl.data.batch import Batch, UsedPrompts
from megatron_rl.data.trajectory import Turn
from megatron_rl.episodes.abort_switch import abort
from megatron_rl.episodes.group import Group
from megatron_rl.episodes.player import Player, RunningGroup
from megatron_rl.episodes.spec import SamplingParams
from megatron_rl.prompts.mixture import Mixture, Pick
from megatron_rl.prompts.order import PromptOrder
from megatron_rl.prompts.screening import PromptScreen
from megatron_rl.prompts.sources import fits
from megatron_rl.rollout.batch_report import NamedParts, make_batch, metrics_by_source
from megatron_rl.rollout.failures import Surplus, wait_for_all
from megatron_rl.rollout.flat_reward import diagnose
from megatron_rl.rollout.gap_samples import fresh_samples
from megatron_rl.servers.fleet import Fleet


class SampledStep(NamedTuple):
    batch: Batch
    first_turns: dict[str, list[Turn]]  # of every episode that was played, by the server that sampled them
    positions: list[int]  # of all the prompts that it has started, even those that it aborted


@dataclass
class Collector:
    config: Config
    fleet: Fleet
    chat: Chat
    player: Player
    prompts: Mixture
    screen: PromptScreen
    used_before: UsedPrompts  # by earlier launches

    def __post_init__(self) -> None:
        rollout = self.config.rollout
        stops = tuple(rollout.stop_strings)
        self.sampling = SamplingParams(
            rollout.temperature, rollout.top_p, rollout.top_k, rollout.max_new_tokens, stops, for_training=True
        )
        self.order = PromptOrder(self.used_before, self.prompts, self._is_usable)
        self.surpluses: list[Surplus] = []
        self.named_parts = NamedParts(self.config, for_training=True)
        self.may_diagnose = all(self._gets_scores(part.reward) for part in self.prompts.parts)
        self.steps: dict[int, asyncio.Task[SampledStep]] = {}  # all that this launch has started and not handed over
        self.has_begun = False

    async def collect(self, step: int) -> Batch:
        """Call it once for each step, in order."""
        if not self.has_begun:
            self.has_begun = True
            self.fleet.take_idle_seconds()  # the launch is no part of the first step
        last_ahead = min(step + self.config.rollout.max_staleness, self.config.run.steps)
        for ahead in range(step, last_ahead + 1):
            if ahead not in self.steps:
                self.steps[ahead] = asyncio.create_task(self.sample_step(ahead, self.first_positions()))
        batch, first_turns, positions = await self.steps.pop(step)
        batch.gap_samples = await fresh_samples(self.fleet, first_turns, version=step - 1)
        if step == self.config.run.steps:  # no failure may show after the job has ended
            await wait_for_all(self.surpluses)
        for surplus in self.surpluses:
            batch.failures += surplus.new_failures(self.config.reward.max_failure_rate)
        self.surpluses = [surplus for surplus in self.surpluses if surplus.tasks]
        batch.metrics["rollout/failed_episodes"] = float(len(batch.failures))
        batch.metrics["time/servers_idle"] = self.fleet.take_idle_seconds()
        batch.used_prompts = self.order.use_up(positions)
        return batch

    def first_positions(self) -> list[int]:
        """For the next step to begin with."""
        rollout = self.config.rollout
        surplus = math.ceil(round(rollout.prompts_per_step * rollout.oversample, 6))
        return self.order.take(rollout.prompts_per_step + surplus)

    async def sample_step(self, step: int, first_positions: list[int]) -> SampledStep:
        rollout = self.config.rollout
        ended, positions = await self._play_until_full(first_positions)
        places = self.order.places
        played = [ended[position] for position in sorted(ended, key=lambda position: places[position].number)]
        batch = make_batch(step, self._choose(played), played, self.chat, self.config)
        self.named_parts.require(played)
        if self.may_diagnose:
            batch.diagnosis = diagnose(played, rollout.max_new_tokens)
            self.may_diagnose = batch.diagnosis is None
        batch.metrics["rollout/epoch"] = self.order.reached(positions) / len(self.prompts)
        missed = [self._pick(other) for position in positions for other in places[position].instead_of]
        unanswered = sum(pick.lacks_answer for pick in missed)
        batch.metrics["rollout/skipped_episodes"] += unanswered * rollout.samples_per_prompt
        if len(self.prompts.names) > 1:
            batch.metrics |= metrics_by_source(played)
        if rollout.drop_tied_groups:
            batch.metrics["rollout/dropped_groups"] = len(played) - rollout.prompts_per_step
            batch.metrics["reward/mean_sampled"] = fmean(each.reward for group in played for each in group.trajectories)
        if rollout.oversample:
            batch.metrics["rollout/aborted_groups"] = len(positions) - len(played)
        first_turns: dict[str, list[Turn]] = defaultdict(list)
        for group in played:
            for episode in group.episodes:
                first_turns[episode.first_server] += episode.trajectory.turns[:1]
        return SampledStep(batch, first_turns, positions)

    async def _play_until_full(self, first: list[int]) -> tuple[dict[int, Group], list[int]]:
        """Returns the groups that have ended, by position, and every position that was started.

        A tied group is replaced as soon as it ends. Timing decides which prompts that takes only with oversampling, or
        while other steps take prompts too.
        """
        rollout = self.config.rollout
        most = max(rollout.prompts_per_step * rollout.max_sampling_rounds, len(first))
        useful = 0
        ended: dict[int, Group] = {}
        running: dict[int, RunningGroup] = {}
        finished: asyncio.Queue[int] = asyncio.Queue()

        def start(position: int) -> None:
            running[position] = self._start(position)
            running[position].task.add_done_callback(lambda _: finished.put_nowait(position))

        try:
            for position in first:
                start(position)
            while running and useful < rollout.prompts_per_step:
                position = await finished.get()
                ended[position] = running.pop(position).task.result()
                if self._is_useful(ended[position]):
                    useful += 1
                elif rollout.drop_tied_groups and len(ended) + len(running) < most:
                    start(*self.order.take(1))
            await abort([recorder.switch for group in running.values() for recorder in group.recorders])
        except BaseException:
            for group in running.values():
                group.task.cancel()
            raise
        await self.fleet.finish_aborts()
        self.surpluses.append(Surplus(list(ended.values()), list(running.values())))
        return ended, [*ended, *running]

    def _start(self, position: int) -> RunningGroup:
        size = self.config.rollout.samples_per_prompt
        return self.player.start_group(f"p{position}", [self._pick(position)], size, self.sampling)

    def _pick(self, position: int) -> Pick:
        return self.prompts.at(position, self.config.run.seed, self.config.data.shuffle)

    def _is_usable(self, position: int) -> bool:
        """Without weights a row that lacks its answer keeps its place, so that an epoch is one pass over the rows."""
        pick = self._pick(position)
        return not (self.prompts.weights and pick.lacks_answer) and fits(self.screen, pick)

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
        is_filtered = self.config.rollout.tie_key is not None and self._gets_scores(group.reward)
        if (algorithm.learns_from_ties or algorithm.distillation.teacher) and not is_filtered:
            return bool(trajectories)
        if algorithm.advantage != "trloo" or self.config.tie_key != "reward" or not trajectories:
            return not group.ties_in(self.config.tie_key)
        rewards = [[turn.reward for turn in member.turns] for member in trajectories]  # equal totals may differ by turn
        return any(map(any, group_advantages("trloo", rewards, algorithm.gamma)))

    def _gets_scores(self, reward: RewardConfig | None) -> bool:
        """Whether a source with this reward of its own gets any score. Otherwise it has only a teacher."""
        environment = self.config.environment
        return bool(reward or environment.name or environment.agent or self.config.reward.group_fn)
