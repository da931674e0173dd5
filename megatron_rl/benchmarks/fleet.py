"""How the rollout process grows with the trajectories in a step, against 64 stand-in servers."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.benchmarks.harness import Bench, timed, watch_memory
from megatron_rl.benchmarks.stand_in import StandIns, sync_stand_ins, write_task
from megatron_rl.benchmarks.tables import Table, summarise_times
from megatron_rl.data.batch import Batch, UsedPrompts
from megatron_rl.job.preflight import Preflight, preflight
from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.workers import Remote, Worker

RESPONSE_TOKENS = 256


async def start_service(service: Remote[RolloutService], checked: Preflight) -> None:
    """Against stand-ins, until it can collect a step."""
    config = checked.config
    assert checked.task
    folder = Path(config.model.path)
    await asyncio.wrap_future(service.call(RolloutService.start_servers, config, folder, [*config.rollout.servers]))
    await asyncio.wrap_future(service.call(RolloutService.start_sampling, checked.task, UsedPrompts()))
    await sync_stand_ins(config, service.part(RolloutService.get_pauses))


def collect(worker: Worker[RolloutService], step: int) -> Batch:
    batch = worker.call(RolloutService.collect, step).result()
    assert isinstance(batch, Batch), "a stand-in never loses its weights"
    return batch


def run(bench: Bench) -> Iterator[Table]:
    servers, sizes = (4, (16, 64)) if bench.small else (64, (1024, 2048, 4096, 8192))
    stand_ins = Worker(StandIns, "the stand-in servers")
    urls = stand_ins.call(StandIns.start, servers).result()
    rows = {}
    for size in sizes:
        config = write_task(bench.scratch, {}, urls, prompts_per_step=size // 8, max_new_tokens=RESPONSE_TOKENS)
        worker = Worker(RolloutService, "the rollout process")
        asyncio.run(start_service(worker, preflight(config, [], 1)))
        assert worker.child
        peak = watch_memory(process=worker.child.process.pid)
        seconds: list[float] = []
        for step in range(1, bench.repeats + 1):
            with timed(seconds):
                if len(collect(worker, step).trajectories) != size:
                    raise RunError("the step lost trajectories")
        rows[f"{size:,} trajectories"] = summarise_times(seconds, peak() / 2**20)
        worker.kill()
    stand_ins.kill()
    yield Table(f"fleet: one step of {RESPONSE_TOKENS}-token responses from {servers} stand-in servers", rows)
