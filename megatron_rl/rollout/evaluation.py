"""Plays the held-out problems, and reports on all of them and on each source.

Every problem weighs the same. An episode without a score stays in every figure, as a wrong one with the lowest score.
"""

import asyncio
import math
from collections import defaultdict
from statistics import fmean

from megatron_rl.algorithms.pass_rates import majority_is_right, pass_at, reported_ks, standard_error
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Evaluation, source_metrics
from megatron_rl.episodes.episode import Episode
from megatron_rl.episodes.group import Group, by_source, undecided_sources
from megatron_rl.episodes.player import Player
from megatron_rl.episodes.rightness import is_verdict
from megatron_rl.episodes.spec import SamplingParams
from megatron_rl.prompts.held_out import HeldOutProblem
from megatron_rl.prompts.screening import PromptScreen
from megatron_rl.prompts.sources import fits
from megatron_rl.prompts.task import Task
from megatron_rl.rewards.math.normal_form import given_answer
from megatron_rl.rollout.batch_report import NamedParts
from megatron_rl.rollout.failures import tolerable_failures
from megatron_rl.runtime import log


class Evaluator:
    def __init__(self, config: Config, player: Player, task: Task, screen: PromptScreen) -> None:
        self.config = config
        self.player = player
        self.screen = screen
        self.problems = task.held_out
        self.sources = task.eval.names if task.eval else set()  # those that may get metrics of their own
        self.named_parts = NamedParts(config, for_training=False)

    async def evaluate(self) -> Evaluation:
        config = self.config
        played = await asyncio.gather(*map(self._play, self.problems))
        failures = tolerable_failures(played, config.reward.max_failure_rate)
        sources = by_source(played)
        if undecided := undecided_sources(sources, config.reward):
            log.warning(
                f"the scores of {', '.join(sorted(undecided)[:5])} do not say which episodes are right, so pass@k and "
                "maj@k are left out; have the reward return an `acc`, or set reward.right_key or reward.right_from"
            )
        figures = _Figures(played, config.eval.samples_per_prompt, undecided)
        metrics = {f"eval/{name}": value for name, value in figures.of(played).items()}
        for source in sorted(self.sources & sources.keys()):
            metrics |= source_metrics(source, figures.of(sources[source]), self.sources, config.checkpoint.keep_best)
        records = [group.record(episode) for group in played for episode in group.episodes]
        for record in records:
            if record["source"] in figures.undecided:
                record["right"] = None
        self.named_parts.require(played)
        return Evaluation(metrics, records, failures)

    def _play(self, problem: HeldOutProblem) -> asyncio.Task[Group]:
        settings = self.config.eval
        rollout = self.config.rollout
        size = max(settings.samples_per_prompt, len(problem.copies))
        temperature = settings.temperature
        if settings.samples_per_prompt == 1 and "temperature" not in settings.model_fields_set:
            # Greedy copies would all be the same. A stray one is no reason to sample its whole source.
            if problem.in_repeated_source:
                temperature = rollout.temperature
            else:
                size = 1
        limit = settings.max_new_tokens or rollout.max_new_tokens
        stops = tuple(rollout.stop_strings)
        sampling = SamplingParams(temperature, settings.top_p, settings.top_k, limit, stops, for_training=False)
        is_overlong = not fits(self.screen, problem.copies[0])
        return self.player.start_group(f"eval{problem.index}", problem.copies, size, sampling, is_overlong).task


class _Figures:
    def __init__(self, played: list[Group], samples: int, undecided: set[str]) -> None:
        self.samples = samples
        self.undecided = undecided
        # For each reward, what an episode without a score counts as: 0, or the lowest value that any episode got.
        self.lowest_score: dict[str, float] = defaultdict(float)
        self.lowest_parts: dict[str, dict[str, float]] = {}
        for group in played:
            judge = repr(group.reward)
            if group.reward and group.has_math_reward:
                self.lowest_score[judge] = min(self.lowest_score[judge], group.reward.args.get("wrong", 0))
            for trajectory in group.trajectories:
                self.lowest_score[judge] = min(self.lowest_score[judge], trajectory.reward)
                lowest = self.lowest_parts.setdefault(judge, {})
                for name, value in trajectory.metrics.items():
                    lowest[name] = min(lowest.get(name, 0.0), value)

    def of(self, groups: list[Group]) -> dict[str, float]:
        rewards = list(map(self._mean_reward, groups))
        values = self._parts(groups) | {"reward": fmean(rewards)} | _counts(groups) | _lengths(groups)
        # A problem's samples go together, so the error comes from the spread between problems.
        error = standard_error(rewards)
        if math.isfinite(error):
            values["reward_stderr"] = error
        if not any(group.source in self.undecided for group in groups):
            values |= self._pass_rates(groups)
        return values

    def _mean_reward(self, group: Group) -> float:
        lowest = self.lowest_score[repr(group.reward)]
        return fmean(episode.trajectory.reward if episode.is_scored else lowest for episode in group.episodes)

    def _parts(self, groups: list[Group]) -> dict[str, float]:
        """A part that only some episodes have is their mean, and comes with their number."""
        values = defaultdict(list)
        weights = defaultdict(list)
        for group in groups:
            for parts in self._parts_of_each_episode(group):
                for name, value in parts.items():
                    values[name].append(value)
                    weights[name].append(1 / len(group.episodes))
        episodes = sum(len(group.episodes) for group in groups)
        means = {name: fmean(values[name], weights[name]) for name in sorted(values)}
        return means | {f"{name}_episodes": len(values[name]) for name in means if len(values[name]) < episodes}

    def _parts_of_each_episode(self, group: Group) -> list[dict[str, float]]:
        # A reward that has scored nothing may have any of the others' parts.
        lowest = self.lowest_parts.get(repr(group.reward))
        if lowest is None:
            lowest = {name: value for parts in self.lowest_parts.values() for name, value in parts.items()}
        # A reward often returns early, with no `acc`, for a response that it cannot read.
        verdicts = {name: value for name, value in lowest.items() if is_verdict(name)}
        return [
            (dict.fromkeys(verdicts, 1.0) if episode.right else verdicts) | episode.trajectory.metrics
            if episode.is_scored
            else lowest
            for episode in group.episodes
        ]

    def _pass_rates(self, groups: list[Group]) -> dict[str, float]:
        """Only for numbers of samples that every problem has."""
        samples = min(len(group.episodes) for group in groups)
        counts = [(len(group.episodes), sum(episode.right for episode in group.scored)) for group in groups]
        rates = {
            f"pass@{k}": fmean(pass_at(k, episodes, right) for episodes, right in counts)
            for k in sorted({*reported_ks(samples), self.samples})
        }
        if voting := _groups_that_vote(groups):
            for k in sorted({samples, self.samples} - {1}):
                rates[f"maj@{k}"] = fmean(_majority(group.episodes[:k]) for group in voting)
            if samples > 1 and len(voting) < len(groups):
                rates["maj_prompts"] = len(voting)
        return rates


def _counts(groups: list[Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    return {
        "prompts": len(groups),
        "episodes": len(episodes),
        "failed_episodes": sum(episode.error is not None for episode in episodes),
        "skipped_episodes": sum(episode.skipped and not episode.overlong for episode in episodes),
        "overlong_episodes": sum(episode.overlong for episode in episodes),
        "context_full_fraction": fmean(episode.context_full for episode in episodes),
    }


def _lengths(groups: list[Group]) -> dict[str, float]:
    """With the responses that were not scored, which are often the longest."""
    sampled = [episode.trajectory for group in groups for episode in group.episodes if episode.trajectory.turns]
    turns = [turn for trajectory in sampled for turn in trajectory.turns]
    if not turns:
        return {}
    return {
        "response_tokens_mean": fmean(len(turn.response) for turn in turns),
        "truncated_fraction": fmean(turn.truncated for turn in turns),
        "turns_mean": len(turns) / len(sampled),
    }


def _groups_that_vote(groups: list[Group]) -> list[Group]:
    """All but those of sources that were scored and have no answers to vote on."""
    answered = {group.source for group in groups if _has_answers(group)}
    scored = {group.source for group in groups if group.scored}
    return [group for group in groups if group.source in answered or group.source not in scored] if answered else []


def _has_answers(group: Group) -> bool:
    return group.problem.answer is not None or any("pred" in episode.texts for episode in group.scored)


def _majority(episodes: list[Episode]) -> float:
    scored = [episode for episode in episodes if episode.is_scored]
    answers = [given_answer(episode.conclusion, episode.texts) for episode in scored]
    return majority_is_right(answers, [episode.right for episode in scored], unscored=len(episodes) - len(scored))
