"""What the buffer gains over synchronous steps and over a queue of whole steps, and how well `plan` foresees it.

The rollout process is the real one. Servers are stand-ins, and the trainer is a wait.
"""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from megatron_rl.benchmarks.decoding import Decoding, LengthBook
from megatron_rl.benchmarks.fleet import start_service
from megatron_rl.benchmarks.harness import Bench
from megatron_rl.benchmarks.stand_in import StandIn, sync_stand_ins, write_task
from megatron_rl.benchmarks.tables import Table, Timing
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Batch
from megatron_rl.job.preflight import preflight
from megatron_rl.models.families import parse_architecture
from megatron_rl.models.hf.published import PUBLISHED_CONFIGS
from megatron_rl.planning.decoding import DecodeSpeed, Lengths
from megatron_rl.planning.hardware import CARDS
from megatron_rl.planning.server_memory import ServerMemory
from megatron_rl.planning.step_time import StepModel, step_time
from megatron_rl.planning.workload import Workload
from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.workers import Worker
from megatron_rl.servers.pauses import Pauses

SERVERS = 2
SAMPLES = 8
UPDATE_SHARE = 0.35  # of the time that servers which are never idle take for a step
SCHEDULES = {"synchronous": (0, 0), "queue, 1": (1, 1), "queue, 2": (2, 2), "buffer, 8 and 2 ahead": (8, 2)}
CLOCK_RATE = 40  # stand-ins are so many times as fast as the modelled servers


@dataclass
class Step:
    seconds: float
    groups: set[str]
    tokens: int
    mean_staleness: float


def run(bench: Bench) -> Iterator[Table]:
    yield _one_slow_prompt_in_eight(bench)
    for colocated in (False, True):
        yield _long_tailed_lengths(bench, colocated)


class OneInEightIsSlow(StandIn):
    def __init__(self, slow_seconds: float) -> None:
        super().__init__()
        self.slow_seconds = slow_seconds
        self.numbers: dict[tuple[int, ...], int] = {}

    async def generate(self, body: dict[str, Any]) -> dict[str, Any]:
        reply = await super().generate(body)
        number = self.numbers.setdefault(tuple(body["input_ids"]), len(self.numbers))
        is_slow = number % 8 == 0 and not body["sampling_params"].get("ignore_eos")  # the gap check's tokens are few
        await asyncio.sleep(self.slow_seconds if is_slow else self.slow_seconds / 30)
        return reply


def _one_slow_prompt_in_eight(bench: Bench) -> Table:
    slow_seconds = 0.1 if bench.small else 6.0
    count = 4 if bench.small else 32
    runs = {}
    for staleness, ahead in ((1, 1), (12, 12), (12, 1)):
        rollout = {"prompts_per_step": 4, "max_new_tokens": 4, "max_staleness": staleness, "steps_ahead": ahead}
        steps = asyncio.run(_play(bench, [OneInEightIsSlow(slow_seconds)], rollout, count, count))
        if set().union(*(step.groups for step in steps)) != {f"p{number}" for number in range(4 * count)}:
            raise RunError("a prompt was not trained")
        runs[f"max_staleness {staleness}, steps_ahead {ahead}"] = steps
    title = f"buffer: {count} steps of 4 prompts, of which one in eight takes {slow_seconds:g} s and the rest a 30th"
    return _table(title, runs)


def _long_tailed_lengths(bench: Bench, colocated: bool) -> Table:
    prompts = 2 if bench.small else 16
    lengths = Lengths(24, 60, 320, 1.0) if bench.small else Lengths(24, 6000, 32768, 1.0)
    speed = _speed_of_a_card(lengths)
    generating = _seconds_if_never_idle(speed, lengths, prompts * SAMPLES)
    updating = UPDATE_SHARE * generating
    best_seconds = generating + updating if colocated else generating
    runs = {}
    modelled = {}
    for name, (staleness, ahead) in SCHEDULES.items():
        book = LengthBook(lengths.of_groups(prompts, SAMPLES))
        rollout = {"prompts_per_step": prompts, "samples_per_prompt": SAMPLES, "max_new_tokens": lengths.limit}
        rollout |= {"max_staleness": staleness, "steps_ahead": ahead}
        warm_up = 2 * ahead + 1
        count = warm_up + (2 if bench.small else max(2 * (staleness + 1), 4))  # a queue repeats itself in half of that
        servers = [Decoding(speed, book) for _ in range(SERVERS)]
        runs[name] = asyncio.run(_play(bench, servers, rollout, count, 10**6, updating, colocated))[warm_up:]
        model = StepModel(prompts, SAMPLES, staleness, ahead, lengths, speed, SERVERS)
        model = model._replace(paused_seconds=updating) if colocated else model._replace(overlapped_seconds=updating)
        modelled[name] = step_time(model).seconds
    where = "colocated" if colocated else "separate"
    title = f"buffer: {prompts} groups of {SAMPLES}, log-normal up to {lengths.limit:,} tokens, on {where} servers"
    table = _table(title, runs)
    limit = prompts * SAMPLES * lengths.mean / best_seconds
    rates = {name: sum(s.tokens for s in steps) / sum(s.seconds for s in steps) for name, steps in runs.items()}
    table.columns |= {"tokens/s": rates, "of limit": {name: rate / limit for name, rate in rates.items()}}
    table.columns["plan's s"] = modelled
    table.notes.append(f"servers that are never idle give {limit:,.0f} tokens/s; an update takes {updating:.2g} s")
    return table


def _speed_of_a_card(lengths: Lengths) -> DecodeSpeed:
    """Qwen3-8B on one H100, as `plan` models it, but with a faster clock."""
    config = Config.model_validate({"model": {"path": "any"}})
    model = parse_architecture(PUBLISHED_CONFIGS["Qwen/Qwen3-8B"])
    card = CARDS["H100"]
    memory = ServerMemory.of(config, model, card.gib, colocated=False, tensor=1)
    slots, *seconds = DecodeSpeed.of(config, model, Workload(lengths.prompt, lengths.mean), card, memory)
    return DecodeSpeed(int(slots), *(each / CLOCK_RATE for each in seconds))


def _seconds_if_never_idle(speed: DecodeSpeed, lengths: Lengths, responses: int) -> float:
    """Every slot is always taken, and no context is prefilled twice."""
    tokens = lengths.quantiles(responses)
    mean_context = (tokens * (lengths.prompt + tokens / 2)).sum() / tokens.sum()
    passes = tokens.sum() / (speed.slots * SERVERS)
    return float(passes * speed.pass_seconds(speed.slots, speed.slots * mean_context))


async def _play(
    bench: Bench,
    servers: list[Any],
    rollout: dict[str, int],
    count: int,
    last_step: int,
    update_seconds: float = 0,
    colocated: bool = False,
) -> list[Step]:
    """The first `count` steps of a run."""
    urls = [await server.start() for server in servers]
    file = write_task(bench.scratch, {"max_position_embeddings": 2**16}, urls, **rollout)
    # A server gets only what it has slots for, as it would with a limit that suits its cache.
    slots = servers[0].speed.slots if isinstance(servers[0], Decoding) else 1024
    checked = preflight(file, [f"run.steps={last_step}", f"server.max_concurrent_requests={slots}"], 1)
    worker = Worker(RolloutService, "the rollout process")
    pauses = worker.part(RolloutService.get_pauses)
    steps = []
    try:
        await start_service(worker, checked)
        for step in range(1, count + 1):
            started = time.monotonic()
            batch = await asyncio.wrap_future(worker.call(RolloutService.collect, step))
            assert isinstance(batch, Batch), "a stand-in never loses its weights"
            if colocated:
                await asyncio.wrap_future(pauses.call(Pauses.release_memory))
            await asyncio.sleep(update_seconds)
            await sync_stand_ins(checked.config, pauses, step)
            if batch.metrics["rollout/staleness"] > rollout["max_staleness"]:
                raise RunError(f"step {step} is staler than its limit")
            groups = {trajectory.group for trajectory in batch.trajectories}
            tokens = sum(len(trajectory.turns[0].response) for trajectory in batch.trajectories)
            steps.append(Step(time.monotonic() - started, groups, tokens, batch.metrics["rollout/staleness_mean"]))
    finally:
        worker.kill()
        for server in servers:
            await server.runner.cleanup()
    return steps


def _table(title: str, runs: dict[str, list[Step]]) -> Table:
    """Steps differ by design, so the time is their mean."""
    seconds = {name: [step.seconds for step in steps] for name, steps in runs.items()}
    rows = {name: Timing(fmean(times), min(times), max(times), None) for name, times in seconds.items()}
    staleness = {
        name: fmean([step.mean_staleness for step in steps], [step.tokens for step in steps])
        for name, steps in runs.items()
    }
    return Table(title, rows, ["the first column is the mean of the steps"], columns={"staleness": staleness})
