"""Plays and scores all the episodes of one prompt."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from megatron_rl.config.schema import EvalConfig, RolloutConfig
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.rollout.episode import Episode, checked_outcome, derive_seed, shortened
from megatron_rl.rollout.guarded_environment import EpisodeFailed
from megatron_rl.rollout.recorder import Player
from megatron_rl.rollout.scores import is_right, penalise_length
from megatron_rl.rollout.scoring import Scoring
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.servers.fleet import Affinity
from megatron_rl.tasks.environment import Problem
from megatron_rl.tasks.group_reward import GroupCall
from megatron_rl.tasks.mixture import Pick
from megatron_rl.tasks.rewards import RewardCall


@dataclass
class Group:
    problem: Problem
    source: str
    episodes: list[Episode]

    @property
    def scored(self) -> list[Episode]:
        """The episodes that neither failed nor were skipped."""
        return [episode for episode in self.episodes if episode.error is None and not episode.skipped]

    @property
    def trajectories(self) -> list[Trajectory]:
        return [episode.trajectory for episode in self.scored]

    @property
    def answer_text(self) -> str | None:
        answer = self.problem.answer
        if answer is None:
            return None
        return shortened(answer if isinstance(answer, str) else json.dumps(answer, default=str, ensure_ascii=False))

    def record(self, episode: Episode) -> dict[str, Any]:
        """One episode, as a line of samples.jsonl or of an evaluation's file."""
        trajectory, is_scored = episode.trajectory, episode.error is None and not episode.skipped
        record = {
            "source": self.source,
            "group": trajectory.group,
            "prompt": self.problem.prompt,
            "response": episode.response,
            "answer": self.answer_text,
            "reward": trajectory.reward if is_scored else None,
            "right": episode.right if is_scored else None,
            "truncated": any(turn.truncated for turn in trajectory.turns),
            "response_tokens": sum(len(turn.response) for turn in trajectory.turns),
            "metrics": trajectory.metrics,
            "texts": episode.texts,
        }
        record |= {"conversation": episode.transcript} if len(trajectory.turns) > 1 else {}
        return record | ({"error": episode.error} if episode.error else {})


@dataclass
class GroupPlayer:
    player: Player
    scoring: Scoring

    async def play(self, pick: Pick, name: str, sampling: RolloutConfig | EvalConfig) -> Group:
        problem, prompts, samples = pick.problem, pick.part.prompts, range(sampling.samples_per_prompt)
        source = pick.part.source_of(problem.row)
        if pick.row in prompts.skipped:
            return Group(problem, source, [Episode(Trajectory(name), skipped=True) for _ in samples])
        play, affinity = self.scoring.play_for(pick), Affinity()
        seeds = [derive_seed(self.player.config.run.seed, name, sample) for sample in samples]
        plays = [self.player.play(play, name, seed, affinity, sampling) for seed in seeds]
        group = Group(problem, source, await asyncio.gather(*plays))
        await self._score(group, pick, sampling)
        return group

    async def _score(self, group: Group, pick: Pick, sampling: RolloutConfig | EvalConfig) -> None:
        # A rank among others says nothing of how good a model is, so an episode's own score comes first.
        has_own_scores = self.scoring.scores_each_episode(pick.part)
        self._note_scores(group, decide_right=has_own_scores)
        if self.scoring.group_pool and group.scored and (isinstance(sampling, RolloutConfig) or not has_own_scores):
            await self._score_together(group, pick.part.prompts.answer_key(group.problem.row), has_own_scores)
            self._note_scores(group, decide_right=not has_own_scores)
        answer = group.answer_text
        for episode in group.scored:
            if isinstance(sampling, RolloutConfig):
                penalise_length(episode, sampling)
            notes = {"source": group.source, "answer": answer, "right": episode.right, "texts": episode.texts or None}
            episode.trajectory.notes = {key: value for key, value in notes.items() if value is not None}
            episode.last_response = None

    def _note_scores(self, group: Group, decide_right: bool) -> None:
        for episode in group.scored:
            episode.score = episode.trajectory.reward
            if decide_right or self.player.config.reward.right_key in episode.trajectory.metrics:
                episode.right = is_right(episode, self.player.config.reward)

    async def _score_together(self, group: Group, answer_key: str | None, has_own_scores: bool) -> None:
        assert self.scoring.group_pool
        episodes = group.scored
        calls = [RewardCall(group.problem, own.last_response, answer_key) for own in episodes if own.last_response]
        call = GroupCall(calls, [own.score for own in episodes], [own.transcript for own in episodes])
        try:
            outcomes = list(map(checked_outcome, await self.scoring.group_pool.score_each(call)))
        except (EpisodeFailed, InputError, RunError) as error:
            for episode in episodes:
                episode.error = shortened(self.player.strike_secrets(f"reward.group_fn failed: {error}"))
            return
        for episode, outcome in zip(episodes, outcomes):
            if outcome.reward is None:
                episode.skipped = True
                continue
            episode.trajectory.metrics |= {"own_score": episode.score} if has_own_scores else {}
            episode.take_notes(outcome, self.player.strike_secrets)
            for turn in episode.trajectory.turns:  # set, not added to, so that equal results tie exactly
                turn.reward = outcome.reward if turn is episode.trajectory.turns[-1] else 0.0
