"""Keeps steps sampling ahead of the trainer, as far as rollout.max_staleness allows."""

import asyncio
from typing import NamedTuple

from megatron_rl.data.batch import Batch
from megatron_rl.rollout.gap_samples import fresh_samples
from megatron_rl.rollout.sampler import SampledStep, Sampler
from megatron_rl.servers.fleet import Fleet


class _Started(NamedTuple):
    first_prompt: int
    work: asyncio.Task[SampledStep]


class StepQueue:
    def __init__(self, sampler: Sampler, fleet: Fleet) -> None:
        self.sampler, self.fleet, self.config = sampler, fleet, sampler.config
        self.started: dict[int, _Started] = {}

    async def collect(self, step: int) -> Batch:
        """After NeedsWeights, call it again for the same step. Nothing that was sampled is lost."""
        version = step - 1  # of the weights that the servers hold now
        self._start_up_to(step, min(step + self.config.rollout.max_staleness, self.config.run.steps))
        batch, first_turns = await self.fleet.result_of(self.started[step].work)
        batch.gap_samples = await self.fleet.side_work(lambda: fresh_samples(self.fleet, first_turns, version))
        del self.started[step]
        # A resume samples the later steps anew, so their prompts do not count as taken.
        following = self.started.get(step + 1)
        batch.prompts_taken = following.first_prompt if following else self.sampler.prompts_taken
        return batch

    def _start_up_to(self, first: int, last: int) -> None:
        for step in range(first, last + 1):
            if step not in self.started:
                positions = self.sampler.take_prompts(self.config.rollout.prompts_per_step)
                self.started[step] = _Started(positions.start, asyncio.create_task(self.sampler.sample_step(positions)))
