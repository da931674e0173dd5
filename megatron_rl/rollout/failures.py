"""Counts failed episodes against reward.max_failure_rate.

Those of a group that oversampling has aborted count against their own step, even if they show only in a later one.
"""

import asyncio
from typing import Any

from megatron_rl.data.environment import Problem
from megatron_rl.episodes.episode import Episode
from megatron_rl.episodes.group import Group
from megatron_rl.episodes.player import RunningGroup
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import RolloutFailed, RunError, excerpt


def tolerable_failures(played: list[Group], max_failure_rate: float) -> list[dict[str, Any]]:
    """Raises if they are too many, or if nothing is left."""
    episodes = [(group.problem, episode) for group in played for episode in group.episodes]
    any_scored = any(group.scored for group in played)
    if failures := _failures(episodes):
        _judge(failures, len(failures), len(episodes), max_failure_rate if any_scored else 0)
    if not any_scored:
        raise RunError("every episode was skipped, for want of a reward or an answer, so nothing can be trained")
    return failures


class Surplus:
    """One step's aborted groups, which may still be in the user's code."""

    def __init__(self, ended: list[Group], aborted: list[RunningGroup]) -> None:
        self.tasks = [group.task for group in aborted]
        self.watched = [recorder for group in aborted for recorder in group.recorders]
        episodes = [episode for group in ended for episode in group.episodes]
        self.episodes = len(episodes) + len(self.watched)  # all that the step has started
        self.failed = sum(episode.error is not None for episode in episodes)  # as far as is known

    def new_failures(self, max_failure_rate: float) -> list[dict[str, Any]]:
        """Raises if the step now has too many. None can show once `tasks` is empty."""
        found = _failures([(recorder.spec.problem, recorder.episode) for recorder in self.watched])
        self.watched = [recorder for recorder in self.watched if recorder.episode.error is None]
        self.failed += len(found)
        if found:
            _judge(found, self.failed, self.episodes, max_failure_rate)
        for task in self.tasks:
            if task.done():
                task.result()  # a fault of the job's own is not lost either
        self.tasks = [task for task in self.tasks if not task.done()]
        return found


async def wait_for_all(surpluses: list[Surplus]) -> None:
    if running := [task for surplus in surpluses for task in surplus.tasks]:
        _, slow = await asyncio.wait(running, timeout=5)
        if slow:
            log.info("waiting for aborted episodes to leave their reward, environment or agent, in case they hang")
            await asyncio.wait(slow)


def _failures(episodes: list[tuple[Problem, Episode]]) -> list[dict[str, Any]]:
    """Lines of failures.jsonl."""
    return [
        {"group": each.trajectory.group, "prompt": problem.prompt, "response": each.response, "error": each.error}
        for problem, each in episodes
        if each.error is not None
    ]


def _judge(new: list[dict[str, Any]], failed: int, episodes: int, max_failure_rate: float) -> None:
    """Raises or warns. The `new` failures are among the `failed` of so many `episodes`."""
    first = new[0]
    report = (
        f"{failed} of {episodes} episodes failed in their reward or environment and have no score. "
        f"The first had the prompt {excerpt(first['prompt'], 200)} and the response "
        f"{excerpt(first['response'], 200)}:\n{first['error']}"
    )
    if failed > max_failure_rate * episodes:
        error = RolloutFailed(f"more than reward.max_failure_rate allows: {report}")
        error.failures = list(new)
        raise error
    log.warning(report)
