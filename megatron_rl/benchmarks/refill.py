"""Replacing each tied group as it ends, beside replacing them in rounds, when lengths have a long tail."""

import asyncio
import dataclasses
import random
from collections.abc import Iterator
from typing import Any

from megatron_rl.algorithms.buffer import Buffer, Worth
from megatron_rl.benchmarks.fleet import start_service
from megatron_rl.benchmarks.harness import Bench, timed
from megatron_rl.benchmarks.stand_in import OneTurn, StandIn, sync_stand_ins, write_task
from megatron_rl.benchmarks.tables import Table, summarise_times
from megatron_rl.data.environment import Outcome, Response
from megatron_rl.job.preflight import preflight
from megatron_rl.rollout.collector import Collector
from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.workers import Remote

LONGEST = 16  # in medians, as a length limit would have it


class LongTailed(StandIn):
    """Lengths are log-normal, and requests do not slow each other, as on a server with room to spare."""

    median_seconds = 0.1  # of a response

    async def generate(self, body: dict[str, Any]) -> dict[str, Any]:
        length = random.Random(body["sampling_params"].get("sampling_seed")).lognormvariate(0, 1)
        await asyncio.sleep(self.median_seconds * min(length, LONGEST))
        return await super().generate(body)


class HalfTied(OneTurn):
    async def step(self, response: Response) -> Outcome:
        return Outcome(0.0) if random.Random(str(self.problem.prompt)).random() < 0.5 else await super().step(response)


class InRounds(Buffer):
    def end(self, group: int, worth: Worth) -> None:
        self.places[group].worth = worth
        self.running -= 1
        if worth != "useful":
            self.dropped[group] = self.places.pop(group)
        if not self.running:
            for _ in range(self.size - len(self.places)):
                self._start()


def run(bench: Bench) -> Iterator[Table]:
    prompts = 4 if bench.small else 64
    seconds = asyncio.run(_time_both(bench, prompts))
    rows = {name: summarise_times(times) for name, times in seconds.items()}
    yield Table(f"refill: {prompts} groups of 8 that teach, where half of all groups tie", rows)


async def _time_both(bench: Bench, prompts: int) -> dict[str, list[float]]:
    server = LongTailed()
    service = RolloutService()
    server.median_seconds /= 20 if bench.small else 1
    rollout = {"prompts_per_step": prompts, "max_new_tokens": 4, "drop_tied_groups": True, "max_sampling_rounds": 100}
    config = write_task(bench.scratch, {}, [await server.start()], **rollout)
    checked = preflight(config, [f"environment.name={__name__}:HalfTied", "server.max_concurrent_requests=1024"], 1)
    await start_service(Remote.here(service, asyncio.get_running_loop()), checked)
    parts = [getattr(service.collector, field.name) for field in dataclasses.fields(Collector)]
    in_rounds = Collector(*parts)
    in_rounds.buffer = InRounds(checked.config.rollout, checked.config.run.steps, in_rounds.buffer.start_group)
    collectors = {"as each group ends": service.collector, "in rounds": in_rounds}
    seconds: dict[str, list[float]] = {name: [] for name in collectors}
    for step in range(1, bench.repeats + 1):
        groups = []
        await sync_stand_ins(checked.config, Remote.here(service.pauses, asyncio.get_running_loop()), step - 1)
        for name, collector in collectors.items():
            with timed(seconds[name]):
                batch = await collector.collect(step)
            groups.append([trajectory.group for trajectory in batch.trajectories])
        if groups[0] != groups[1] or len(groups[0]) != 8 * prompts:
            raise RunError("the two ways fill the step with different groups, so they are not timed")
    await service.close()
    await server.runner.cleanup()
    return seconds
