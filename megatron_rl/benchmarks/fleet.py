"""How the rollout process grows with the trajectories in a step, against 64 stand-in servers."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.benchmarks.harness import Bench, watch_memory
from megatron_rl.benchmarks.stand_in import StandIns, sync_stand_ins, write_task
from megatron_rl.benchmarks.tables import Table, summarise_times
from megatron_rl.data.batch import Batch, UsedPrompts
from megatron_rl.job.preflight import Preflight, preflight
from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.workers import Worker

RESPONSE_TOKENS = 256


def synced_rollout_process(checked: Preflight) -> Worker[RolloutService]:
    config = checked.config
    worker = Worker(RolloutService, "the rollout process")
    assert checked.task
    worker.call(RolloutService.start_servers, config, Path(config.model.path), list(config.rollout.servers)).result()
    worker.call(RolloutService.start_sampling, checked.task, UsedPrompts()).result()
    asyncio.run(sync_stand_ins(config, worker.part(RolloutService.get_pauses)))
    return worker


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
        worker = synced_rollout_process(preflight(config, [], 1))
        peak = watch_memory(process=worker.child.process.pid)
        seconds = []
        for step in range(1, bench.repeats + 1):
            started = time.perf_counter()
            if len(collect(worker, step).trajectories) != size:
                raise RunError("the step lost trajectories")
            seconds.append(time.perf_counter() - started)
        rows[f"{size:,} trajectories"] = summarise_times(seconds, peak() / 2**20)
        worker.kill()
    stand_ins.kill()
    yield Table(f"fleet: one step of {RESPONSE_TOKENS}-token responses from {servers} stand-in servers", rows)
