"""Makes a batch of played groups, with what happened while they were sampled: failures, metrics and examples."""

import logging
from collections import deque
from statistics import fmean
from typing import Any

from megatron_rl.data.batch import Batch
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.rollout.groups import Group
from megatron_rl.runtime.errors import RolloutFailed, RunError, excerpt
from megatron_rl.tasks.chat import Chat

log = logging.getLogger("megatron_rl")
SAMPLES_SHOWN = 3


def make_batch(kept: list[Group], played: list[Group], chat: Chat, max_failure_rate: float) -> Batch:
    """The trajectories come from the groups that are kept. Failures and metrics cover all that were played."""
    episodes = [episode for group in played for episode in group.episodes]
    trajectories = [trajectory for group in kept for trajectory in group.trajectories]
    if failures := _failures(played):
        report = _describe(failures, len(episodes))
        if len(failures) > max_failure_rate * len(episodes) or not trajectories:
            error = RolloutFailed(f"more than reward.max_failure_rate allows: {report}")
            error.failures = list(failures)
            raise error
        log.warning(report)
    if not trajectories:
        raise RunError("every episode was skipped, for want of a reward or an answer, so nothing can be trained")
    metrics = {
        "rollout/failed_episodes": float(len(failures)),
        "rollout/skipped_episodes": sum(episode.skipped for episode in episodes),
        "rollout/context_full_fraction": fmean(episode.context_full for episode in episodes),
    }
    spacing = max(len(trajectories) // SAMPLES_SHOWN, 1)
    samples = [_as_text(trajectory, chat) for trajectory in trajectories[::spacing][:SAMPLES_SHOWN]]
    return Batch(trajectories, metrics, samples, failures)


def _failures(groups: list[Group]) -> list[dict[str, Any]]:
    return [
        {
            "group": episode.trajectory.group,
            "prompt": group.problem.prompt,
            "response": episode.response,
            "error": episode.error,
        }
        for group in groups
        for episode in group.episodes
        if episode.error is not None
    ]


def _describe(failures: list[dict[str, Any]], episodes: int) -> str:
    first = failures[0]
    return (
        f"{len(failures)} of {episodes} episodes failed in their reward or environment and are left out. "
        f"The first had the prompt {excerpt(first['prompt'], 200)} and the response "
        f"{excerpt(first['response'], 200)}:\n{first['error']}"
    )


def _as_text(trajectory: Trajectory, chat: Chat) -> dict[str, Any]:
    (last_prompt,) = deque(trajectory.prompts(), maxlen=1)
    return {
        "prompt": chat.decode(last_prompt.tolist()),
        "response": chat.decode(trajectory.turns[-1].response.tolist()),
        "reward": trajectory.reward,
    }
