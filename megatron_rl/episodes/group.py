"""Plays and scores all the episodes of one prompt."""

import asyncio
import itertools
import json
from dataclasses import dataclass
from typing import Any

from megatron_rl.config.schema import EvalConfig, RewardConfig, RolloutConfig
from megatron_rl.data.environment import Problem
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.episodes.episode import Episode, checked_outcome, derive_seed, shortened
from megatron_rl.episodes.guarded_environment import EpisodeFailed
from megatron_rl.episodes.recorder import EpisodeRecorder, Player
from megatron_rl.episodes.rightness import is_right, right_key
from megatron_rl.episodes.scores import penalise_length
from megatron_rl.episodes.scoring import Scoring
from megatron_rl.prompts.mixture import Pick
from megatron_rl.rewards.function import RewardCall
from megatron_rl.rewards.group_function import GroupCall
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.servers.fleet import Affinity


@dataclass
class Group:
    problem: Problem
    source: str
    episodes: list[Episode]
    reward: RewardConfig | None = None  # None where an environment, an agent or only `reward.group_fn` scores it

    @property
    def scored(self) -> list[Episode]:
        """The episodes that neither failed nor were skipped."""
        return [episode for episode in self.episodes if episode.is_scored]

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
        trajectory = episode.trajectory
        record = {
            "source": self.source,
            "group": trajectory.group,
            "prompt": self.problem.prompt,
            "response": episode.response,
            "answer": self.answer_text,
            "reward": trajectory.reward if episode.is_scored else None,
            "right": episode.right if episode.is_scored else None,
            "truncated": any(turn.truncated for turn in trajectory.turns),
            "response_tokens": sum(len(turn.response) for turn in trajectory.turns),
            "metrics": trajectory.metrics,
            "texts": episode.texts,
        }
        record |= {"conversation": episode.transcript} if len(trajectory.turns) > 1 else {}
        if episode.skipped:
            record["skipped"] = "its prompt is too long" if episode.overlong else "it has no answer or got no reward"
        return record | ({"error": episode.error} if episode.error else {})


@dataclass
class GroupPlayer:
    player: Player
    scoring: Scoring

    def recorders(self, name: str, sampling: RolloutConfig | EvalConfig) -> list[EpisodeRecorder]:
        """One for each episode of a group."""
        affinity = Affinity()
        seeds = [derive_seed(self.player.config.run.seed, name, n) for n in range(sampling.samples_per_prompt)]
        return [EpisodeRecorder(self.player, name, seed, affinity, sampling) for seed in seeds]

    async def play(self, copies: list[Pick], recorders: list[EpisodeRecorder], is_overlong: bool = False) -> Group:
        """The episodes take turns among the `copies`, which are the rows of one problem."""
        pick = copies[0]
        problem = pick.problem
        group = Group(problem, pick.part.source_of(problem.row), [], pick.part.reward)
        if is_overlong or pick.row in pick.part.prompts.skipped:
            group.episodes = [Episode(Trajectory(each.group), skipped=True, overlong=is_overlong) for each in recorders]
            return group
        plays = itertools.cycle(map(self.scoring.play_for, copies))
        group.episodes = await asyncio.gather(*map(self.player.play, plays, recorders))
        if not any(recorder.switch.has_cut_off for recorder in recorders):
            await self._score(group, pick, recorders[0].sampling)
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
        settings = self.player.config.reward
        for episode in group.scored:
            episode.score = episode.trajectory.reward
            if decide_right or right_key(episode, settings) in episode.trajectory.metrics:
                episode.right = is_right(episode, settings)

    async def _score_together(self, group: Group, answer_key: str | None, has_own_scores: bool) -> None:
        assert self.scoring.group_pool
        episodes = group.scored
        calls = [RewardCall(group.problem, own.last_response, answer_key) for own in episodes if own.last_response]
        call = GroupCall(calls, [own.score for own in episodes], [own.transcript for own in episodes])
        try:
            outcomes = list(map(checked_outcome, await self.scoring.group_pool.score_each(call)))
        except (EpisodeFailed, InputError, RunError) as error:
            for episode in episodes:
                episode.error = shortened(f"reward.group_fn failed: {error}")
            return
        for episode, outcome in zip(episodes, outcomes):
            if outcome.reward is None:
                episode.skipped = True
                continue
            episode.trajectory.metrics |= {"own_score": episode.score} if has_own_scores else {}
            episode.take_notes(outcome)
            for turn in episode.trajectory.turns:  # set, not added to, so that equal results tie exactly
                turn.reward = outcome.reward if turn is episode.trajectory.turns[-1] else 0.0
