"""Counts failed episodes against reward.max_failure_rate.

In training they count against the step that their group was started for, whenever they show. Episodes that hang are
the last to end, so those of several steps would otherwise be judged together.
"""

import asyncio
from collections import Counter, defaultdict
from typing import Any

from megatron_rl.data.environment import Problem
from megatron_rl.episodes.episode import Episode
from megatron_rl.episodes.group import Group
from megatron_rl.episodes.player import RunningGroup
from megatron_rl.episodes.recorder import EpisodeRecorder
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


class FailureLedger:
    def __init__(self, max_failure_rate: float, usual_episodes: int) -> None:
        """`usual_episodes` are those of a step."""
        self.max_failure_rate = max_failure_rate
        self.usual_episodes = usual_episodes
        self.started: Counter[int] = Counter()  # episodes, by the step that they were started for
        self.failed: Counter[int] = Counter()
        self.steps: dict[EpisodeRecorder, int] = {}  # of the episodes that may still fail
        self.watched: list[RunningGroup] = []

    def note_start(self, group: RunningGroup, step: int) -> None:
        self.started[step] += len(group.recorders)
        self.steps |= dict.fromkeys(group.recorders, step)

    def watch(self, groups: list[RunningGroup]) -> None:
        """They have left the buffer. An aborted one may still be in the user's code."""
        self.watched += groups

    async def wait_for_all(self) -> None:
        if running := [group.task for group in self.watched if not group.task.done()]:
            _, slow = await asyncio.wait(running, timeout=5)
            if slow:
                log.info("waiting for aborted episodes to leave their reward, environment or agent, in case they hang")
                await asyncio.wait(slow)

    def new_failures(self) -> list[dict[str, Any]]:
        """Raises if a step now has too many."""
        by_step = defaultdict(list)
        for group in self.watched:
            for recorder in group.recorders:
                has_failed = recorder.episode.error is not None
                if recorder in self.steps and (has_failed or group.task.done()):
                    by_step[self.steps.pop(recorder)].append((recorder.spec.problem, recorder.episode))
            if group.task.done():
                group.task.result()  # a fault of the job's own is not lost either
        self.watched = [group for group in self.watched if not group.task.done()]
        failures = []
        for step, episodes in by_step.items():
            if found := _failures(episodes):
                self.failed[step] += len(found)
                _judge(found, self.failed[step], max(self.started[step], self.usual_episodes), self.max_failure_rate)
                failures += found
        return failures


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
