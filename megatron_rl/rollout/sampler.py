"""Turns prompts into a step's batch: groups, dropped ties, failures, and steps sampled ahead of time."""

import asyncio
import logging
from collections.abc import Callable
from statistics import fmean
from typing import Any

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.config.schema import EvalConfig, RolloutConfig
from megatron_rl.data.batch import Batch
from megatron_rl.data.trajectory import Trajectory, Turn, is_tied
from megatron_rl.rollout.episode import Episode, Player, derive_seed
from megatron_rl.rollout.gap_samples import fresh_samples
from megatron_rl.runtime.errors import RolloutFailed, RunError, excerpt
from megatron_rl.servers.fleet import Route
from megatron_rl.tasks.environment import Environment, Problem
from megatron_rl.tasks.prompts import PromptSet
from megatron_rl.tasks.task import Task

log = logging.getLogger("megatron_rl")
SAMPLES_SHOWN = 3

type Group = list[tuple[Problem, Episode]]


class Sampler:
    def __init__(
        self, player: Player, task: Task, make: Callable[[Problem, PromptSet], Environment], prompts_taken: int
    ) -> None:
        self.player, self.config, self.task, self.make = player, player.config, task, make
        self.prompts_taken = prompts_taken
        self.steps: dict[int, tuple[int, asyncio.Task[Batch]]] = {}  # step -> its first prompt and its work

    async def collect(self, step: int) -> Batch | None:
        """None asks for a sync and another call. The servers hold version `step` − 1, which bounds the staleness."""
        rollout = self.config.rollout
        for ahead in range(step, min(step + rollout.max_staleness, self.config.run.steps) + 1):
            if ahead not in self.steps:
                positions = self._take(rollout.prompts_per_step)
                self.steps[ahead] = (positions.start, asyncio.create_task(self._sample_step(positions)))
        if not await self.player.fleet.finished(self.steps[step][1]):
            return None
        batch, fleet = self.steps[step][1].result(), self.player.fleet
        samples = await fleet.side_work(lambda: fresh_samples(fleet, batch.turns_by_server, step - 1))
        if samples is None:
            return None
        del self.steps[step]
        batch.turns_by_server = samples
        batch.prompts_taken = self.steps[step + 1][0] if step + 1 in self.steps else self.prompts_taken
        return batch

    async def evaluate(self) -> Batch | None:
        return await self.player.fleet.side_work(self._sample_evaluation)

    def _take(self, count: int) -> range:
        self.prompts_taken += count
        return range(self.prompts_taken - count, self.prompts_taken)

    async def _sample_step(self, positions: range) -> Batch:
        rollout, prompts, wanted = self.config.rollout, self.task.train, len(positions)
        groups: list[Group] = []
        for rounds_left in reversed(range(rollout.max_sampling_rounds if rollout.drop_tied_groups else 1)):
            rows = {
                position: prompts.index_at(position, self.config.run.seed, self.config.data.shuffle)
                for position in positions
            }
            groups += await asyncio.gather(*(self._group(prompts, row, f"p{p}", rollout) for p, row in rows.items()))
            useful = [group for group in groups if self._teaches(_finished(group))]
            if len(useful) >= wanted or not rounds_left:
                break
            positions = self._take(wanted - len(useful))
        if not rollout.drop_tied_groups:
            return self._batch(groups, groups)
        tied = [group for group in groups if _finished(group) and not self._teaches(_finished(group))]
        batch = self._batch((useful + tied)[:wanted], groups)
        batch.sampling_metrics |= {
            "rollout/dropped_groups": len(groups) - wanted,
            "reward/mean_sampled": fmean(member.reward for group in groups for member in _finished(group)),
        }
        return batch

    def _teaches(self, group: list[Trajectory]) -> bool:
        algorithm = self.config.algorithm
        if algorithm.advantage != "trloo" or not group:
            return not is_tied(group)
        rewards = [[turn.reward for turn in member.turns] for member in group]  # equal totals may differ by turn
        return any(map(any, group_advantages("trloo", rewards, algorithm.gamma)))

    async def _sample_evaluation(self) -> Batch:
        prompts, settings = self.task.eval, self.config.eval
        assert prompts is not None
        rows = range(len(prompts))[: settings.max_prompts]
        groups = await asyncio.gather(*(self._group(prompts, row, f"eval{row}", settings) for row in rows))
        return self._batch(groups, groups)

    async def _group(self, prompts: PromptSet, row: int, name: str, sampling: RolloutConfig | EvalConfig) -> Group:
        route, problem = Route(), prompts[row]
        if row in prompts.skipped:
            return [(problem, Episode(Trajectory(name, []), skipped=True))] * sampling.samples_per_prompt
        tools = prompts.tools(problem.row)
        seeds = [derive_seed(self.config.run.seed, name, sample) for sample in range(sampling.samples_per_prompt)]
        # Each episode gets a copy of the row, which its environment may change.
        plays = (
            self.player.play(lambda: self.make(prompts[row], prompts), tools, name, seed, route, sampling)
            for seed in seeds
        )
        return [(problem, episode) for episode in await asyncio.gather(*plays)]

    def _batch(self, kept: list[Group], sampled: list[Group]) -> Batch:
        episodes = [pair for group in sampled for pair in group]
        failures: list[dict[str, Any]] = [
            {
                "group": episode.trajectory.group,
                "prompt": problem.prompt,
                "response": episode.response,
                "error": episode.error,
            }
            for problem, episode in episodes
            if episode.error is not None
        ]
        trajectories = [trajectory for group in kept for trajectory in _finished(group)]
        if failures:
            first = failures[0]
            report = (
                f"{len(failures)} of {len(episodes)} episodes failed in their reward or environment and are left out. "
                f"The first had the prompt {excerpt(first['prompt'], 200)} and the response "
                f"{excerpt(first['response'], 200)}:\n{first['error']}"
            )
            if len(failures) > self.config.reward.max_failure_rate * len(episodes) or not trajectories:
                error = RolloutFailed(f"more than reward.max_failure_rate allows: {report}")
                error.failures = list(failures)
                raise error
            log.warning(report)
        if not trajectories:
            raise RunError("every episode was skipped, for want of a reward or an answer, so nothing can be trained")
        metrics = {
            "rollout/failed_episodes": float(len(failures)),
            "rollout/skipped_episodes": sum(episode.skipped for _, episode in episodes),
            "rollout/context_full_fraction": fmean(episode.context_full for _, episode in episodes),
        }
        by_server: dict[str, list[Turn]] = {}
        for _, episode in episodes:
            by_server.setdefault(episode.first_server, []).extend(episode.trajectory.turns[:1])
        shown = trajectories[:: max(len(trajectories) // SAMPLES_SHOWN, 1)][:SAMPLES_SHOWN]
        return Batch(
            trajectories,
            metrics,
            [self._as_text(trajectory) for trajectory in shown],
            failures,
            turns_by_server=by_server,
        )

    def _as_text(self, trajectory: Trajectory) -> dict[str, Any]:
        last, decode = trajectory.turns[-1], self.player.chat.decode
        return {
            "prompt": decode(last.prompt.tolist()),
            "response": decode(last.response.tolist()),
            "reward": trajectory.reward,
        }


def _finished(group: Group) -> list[Trajectory]:
    return [episode.trajectory for _, episode in group if episode.error is None and not episode.skipped]
