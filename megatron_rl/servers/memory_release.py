"""Has colocated servers give their GPUs' memory to the trainer. The next weight sync takes it back."""

import asyncio
import logging

from megatron_rl.servers.client import POLL_SECONDS, ServerDown
from megatron_rl.servers.fleet import Fleet
from megatron_rl.servers.server import Server

log = logging.getLogger("megatron_rl")


async def release_memory(fleet: Fleet) -> None:
    """A server that loaded during the trainer's turn would take the trainer's memory. So none may."""
    fleet.may_start.clear()
    if loading := _loading(fleet):
        log.info(f"the trainer waits for {', '.join(loading)} to start or end, since they share the GPUs")
    while _loading(fleet):
        await asyncio.sleep(POLL_SECONDS)
    live = [server for server in fleet.servers if server.state != "down"]
    for server in live:
        server.become("stale")  # so whatever is asked next brings on a sync
    await asyncio.gather(*(_release(server, fleet.config.sync.timeout_seconds) for server in live))


async def _release(server: Server, seconds: float) -> None:
    try:
        await server.call("pause_generation", {"mode": "retract"}, seconds)
        await server.call("release_memory_occupation", {"tags": ["kv_cache", "cuda_graph", "weights"]}, seconds)
    except ServerDown:
        while server.has_process:  # its memory is free only once its supervisor has ended it
            await asyncio.sleep(POLL_SECONDS)


def _loading(fleet: Fleet) -> list[str]:
    return [server.name for server in fleet.servers if server.has_process and server.state == "down"]
