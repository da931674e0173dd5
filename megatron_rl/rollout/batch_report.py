"""Makes a batch of played groups, with what happened while they were sampled: failures, metrics and examples."""

from collections import deque
from statistics import fmean
from typing import Any

import numpy as np

from megatron_rl.chat.template import Chat
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Batch, sample_metrics
from megatron_rl.data.columns.ragged import Ragged
from megatron_rl.data.columns.token_sets import KEPT
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.episodes.group import Group, by_source
from megatron_rl.episodes.player import RunningGroup
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.fleet import TokenCounts


def make_batch(step: int, kept: list[Group], played: list[Group], chat: Chat, config: Config) -> Batch:
    """The trajectories come from the groups that are kept. Metrics cover all that were played."""
    tie_key = config.rollout.tie_key or "score"
    episodes = [episode for group in played for episode in group.episodes]
    trajectories = [trajectory for group in kept for trajectory in group.trajectories]
    grades = [[(episode.part(tie_key), episode.right) for episode in group.scored] for group in played if group.scored]
    metrics = sample_metrics(trajectories, step, grades) | {
        "rollout/skipped_episodes": sum(episode.skipped for episode in episodes),
        "rollout/context_full_fraction": fmean(episode.context_full for episode in episodes),
    }
    if later_turns := sum(max(len(episode.trajectory.turns) - 1, 0) for episode in episodes):
        metrics["rollout/rerendered_fraction"] = sum(episode.rerendered_turns for episode in episodes) / later_turns
    if calls := sum(episode.tool_calls for episode in episodes):
        metrics["rollout/bad_tool_call_fraction"] = sum(episode.bad_tool_calls for episode in episodes) / calls
    if calls or config.environment.max_turns > 1:
        metrics["rollout/tool_calls_mean"] = calls / len(episodes)
    if config.rollout.kept_at_most:
        metrics |= _kept_metrics(trajectories, config.rollout.kept_at_most)
    return Batch(trajectories, metrics, _samples(kept, chat))


def _kept_metrics(trajectories: list[Trajectory], top_k: int) -> dict[str, float]:
    sets = [turn.columns[KEPT] for trajectory in trajectories for turn in trajectory.turns]
    sizes = np.concatenate([kept.lengths for kept in sets if isinstance(kept, Ragged)])
    return {
        "rollout/kept_tokens_mean": float(sizes.mean()),
        "rollout/top_k_binding_fraction": float((sizes >= top_k).mean()),
    }


def metrics_by_source(played: list[Group]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for source, groups in by_source([group for group in played if group.scored]).items():
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        turns = [turn for trajectory in trajectories for turn in trajectory.turns]
        metrics |= {
            f"reward/{source}/mean": fmean(trajectory.reward for trajectory in trajectories),
            f"rollout/{source}/groups": len(groups),
            f"rollout/{source}/response_tokens_mean": fmean(len(turn.response) for turn in turns),
            f"rollout/{source}/truncated_fraction": fmean(turn.truncated for turn in turns),
        }
    return metrics


def token_metrics(batch: Batch, groups: list[RunningGroup], counts: TokenCounts) -> dict[str, float]:
    """`groups` are all that leave the buffer with this batch, whether they are trained or not."""
    generated = counts.cancelled + sum(recorder.generated_tokens for group in groups for recorder in group.recorders)
    trained = sum(len(turn.response) for trajectory in batch.trajectories for turn in trajectory.turns)
    metrics = {"rollout/untrained_token_fraction": 1 - trained / generated}
    if counts.prompt:
        metrics["perf/cache_hit_rate"] = counts.cached / counts.prompt
    return metrics


def _samples(kept: list[Group], chat: Chat) -> list[dict[str, Any]]:
    """The best episode, a middling one and the worst."""
    ranked = [(group, episode) for group in kept for episode in group.scored]
    ranked.sort(key=lambda pair: -pair[1].trajectory.reward)
    samples = []
    for place in sorted({0, len(ranked) // 2, len(ranked) - 1}):
        group, episode = ranked[place]
        (last_prompt,) = deque(episode.trajectory.prompts(), maxlen=1)
        samples.append(group.record(episode) | {"prompt": chat.decode(last_prompt.tolist())})
    return samples


class NamedParts:
    """Makes sure that the parts of the score which the config names exist, so that none is misspelt in silence."""

    def __init__(self, config: Config, for_training: bool) -> None:
        named = {"rollout.tie_key": config.rollout.tie_key} if for_training else {}
        named |= {"reward.right_key": config.reward.right_key}
        self.unseen = {key: name for key, name in named.items() if name and name not in ("reward", "score")}
        skips_a_reward = config.reward.group_fn and not for_training
        self.has_one_reward = not skips_a_reward and not any(source.reward for source in config.sources)

    def require(self, played: list[Group]) -> None:
        """With several rewards a batch may rightly lack a part, so then it only warns, once."""
        names = {name for group in played for each in group.trajectories for name in each.metrics} | {"score"}
        problems = [
            f"{key}: no episode's score has a part {name}; use one of {', '.join(sorted(names))}"
            for key, name in self.unseen.items()
            if name not in names
        ]
        self.unseen = {}
        if problems and self.has_one_reward:
            raise RunError("\n".join(problems))
        for problem in problems:
            log.warning(problem)
