"""Many agents' episodes at once against a stand-in server, to show how time and memory grow with their number."""

import asyncio
from collections.abc import Iterator

import aiohttp

from megatron_rl.benchmarks.fleet import start_service
from megatron_rl.benchmarks.harness import Bench, timed, watch_memory
from megatron_rl.benchmarks.stand_in import StandIn, write_task
from megatron_rl.benchmarks.tables import Table, summarise_times
from megatron_rl.data.environment import Endpoint, Problem
from megatron_rl.job.preflight import preflight
from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.network import allow_many_sockets
from megatron_rl.runtime.workers import Remote

SAMPLES = 8
CALLS = 3


async def agent(problem: Problem, endpoint: Endpoint) -> float:
    messages = [{"role": "user", "content": problem.prompt}]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {endpoint.api_key}"}) as session:
        for _ in range(CALLS):
            async with session.post(f"{endpoint.base_url}/chat/completions", json={"messages": messages}) as reply:
                messages += [(await reply.json())["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    return 1.0


def run(bench: Bench) -> Iterator[Table]:
    allow_many_sockets()
    sizes = (8, 16) if bench.small else (256, 512, 1024)
    table = Table(f"agents: episodes of {CALLS} calls, all open at once; memory is the rollout process's", {})
    for size in sizes:
        seconds, peak = asyncio.run(_time_steps(bench, size))
        table.rows[f"{size} episodes"] = summarise_times(seconds, peak / 2**20)
    yield table


async def _time_steps(bench: Bench, episodes: int) -> tuple[list[float], int]:
    server = StandIn()
    service = RolloutService()
    urls = [await server.start()]
    config = write_task(bench.scratch, {}, urls, prompts_per_step=episodes // SAMPLES, max_new_tokens=64)
    environment = f"environment={{name: null, agent: '{__name__}:agent', max_turns: {CALLS}, workers: 1}}"
    await start_service(Remote.here(service, asyncio.get_running_loop()), preflight(config, [environment], 1))
    seconds: list[float] = []
    peak = watch_memory()
    for step in range(1, bench.repeats + 1):
        with timed(seconds):
            batch = await service.collector.collect(step)
        if [len(trajectory.turns) for trajectory in batch.trajectories] != [CALLS] * episodes:
            raise RunError("not every episode has all its calls, so the step is not timed")
    await service.close()
    await server.runner.cleanup()
    return seconds, peak()
