"""Counts the failures in groups that oversampling has aborted, some of which show only in a later step."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.episodes.group import Group
from megatron_rl.episodes.player import RunningGroup
from megatron_rl.episodes.recorder import EpisodeRecorder
from megatron_rl.rollout.batch_report import failure_record, judge_failures

log = logging.getLogger("megatron_rl")


@dataclass
class Surplus:
    """One step's aborted groups. Their failures count against that step, whenever they show."""

    groups: list[RunningGroup]
    episodes: int  # all that the step has started
    failed: int  # as far as is known
    counted: set[EpisodeRecorder] = field(default_factory=set)

    def new_failures(self) -> list[dict[str, Any]]:
        found = []
        for group in self.groups:
            for recorder in group.recorders:
                if recorder.episode.error is not None and recorder not in self.counted:
                    self.counted.add(recorder)
                    found.append(failure_record(recorder.spec.problem, recorder.episode))
        self.failed += len(found)
        return found


async def abort(groups: list[RunningGroup]) -> None:
    switches = [recorder.switch for group in groups for recorder in group.recorders]
    for switch in switches:
        switch.throw()
    for switch in switches:
        await switch.off_the_servers()


class SurplusWatch:
    def __init__(self, max_failure_rate: float) -> None:
        self.max_failure_rate = max_failure_rate
        self.steps: list[Surplus] = []

    def add(self, ended: list[Group], aborted: list[RunningGroup]) -> None:
        """Takes all the groups of one step."""
        episodes = [episode for group in ended for episode in group.episodes]
        failed = sum(episode.error is not None for episode in episodes)
        self.steps.append(Surplus(aborted, len(episodes) + sum(len(group.recorders) for group in aborted), failed))

    async def new_failures(self, wait: bool) -> list[dict[str, Any]]:
        """Raises if a step now has too many. With `wait`, none can show later."""
        running = [group.task for step in self.steps for group in step.groups if not group.task.done()]
        if wait and running:
            _, slow = await asyncio.wait(running, timeout=5)
            if slow:
                log.info("waiting for aborted episodes to leave their reward, environment or agent, in case they hang")
                await asyncio.wait(slow)
        failures = []
        for step in self.steps:
            if found := step.new_failures():
                judge_failures(found, step.failed, step.episodes, self.max_failure_rate)
                failures += found
            for group in step.groups:
                if group.task.done():
                    group.task.result()  # a fault of the job's own is not lost either
            step.groups = [group for group in step.groups if not group.task.done()]
        self.steps = [step for step in self.steps if step.groups]
        return failures
