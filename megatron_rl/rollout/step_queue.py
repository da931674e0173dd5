"""Keeps steps sampling ahead of the trainer, as far as rollout.max_staleness allows."""

import asyncio

from megatron_rl.data.batch import Batch
from megatron_rl.rollout.gap_samples import fresh_samples
from megatron_rl.rollout.sampler import SampledStep, Sampler
from megatron_rl.servers.fleet import Fleet


class StepQueue:
    def __init__(self, sampler: Sampler, fleet: Fleet) -> None:
        self.sampler = sampler
        self.fleet = fleet
        self.config = sampler.config
        self.started: dict[int, asyncio.Task[SampledStep]] = {}
        self.has_begun = False

    async def collect(self, step: int) -> Batch:
        """After NeedsWeights, call it again for the same step. Nothing that was sampled is lost."""
        if not self.has_begun:
            self.has_begun = True
            self.fleet.take_idle_seconds()  # the launch is no part of the first step
        version = step - 1  # of the weights that the servers hold now
        self._start_up_to(step, min(step + self.config.rollout.max_staleness, self.config.run.steps))
        batch, first_turns, positions = await self.fleet.result_of(self.started[step])
        batch.gap_samples = await self.fleet.side_work(lambda: fresh_samples(self.fleet, first_turns, version))
        late_failures = await self.sampler.surplus.new_failures(wait=step == self.config.run.steps)
        batch.failures += late_failures
        batch.sampling_metrics["rollout/failed_episodes"] += len(late_failures)
        del self.started[step]
        batch.used_prompts = self.sampler.order.use_up(positions)
        batch.sampling_metrics["time/servers_idle"] = self.fleet.take_idle_seconds()
        return batch

    def _start_up_to(self, first: int, last: int) -> None:
        for step in range(first, last + 1):
            if step not in self.started:
                self.started[step] = asyncio.create_task(self.sampler.sample_step(self.sampler.first_positions()))
