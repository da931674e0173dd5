"""Looks at servers that another process drives, as `megatron-rl serve` and the doctor must."""

import asyncio
import contextlib
import time
from typing import Any, Literal

from megatron_rl.config.schema import Config
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers import client
from megatron_rl.servers.launch.keeper import Process
from megatron_rl.servers.launch.process import ServerLaunch


async def watch_from_outside(launch: ServerLaunch, url: str, admin_key: str, process: Process) -> None:
    """Returns once the server has ended or hangs."""
    has_started = asyncio.Event()
    watches = [
        asyncio.create_task(_until_unhealthy(launch, url, admin_key, process, has_started)),
        asyncio.create_task(_until_its_scheduler_is_stuck(launch.config, url, admin_key, has_started)),
    ]
    try:
        done, _ = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for watch in watches:
            watch.cancel()
        await asyncio.wait(watches)
    log.warning(f"{url} {'hangs' if process.running else 'ended'}; see {launch.log_file}")


async def _until_unhealthy(
    launch: ServerLaunch, url: str, admin_key: str, process: Process, has_started: asyncio.Event
) -> None:
    """From here a pause for a weight sync looks like a slow start."""
    settings = launch.config.server
    last_healthy = last_unready = time.monotonic()
    while process.running:
        stuck_for = time.monotonic() - max(last_healthy, last_unready)
        unready_for = last_unready - last_healthy
        if stuck_for >= 2 * settings.hang_seconds or unready_for >= settings.start_timeout_seconds:
            break
        await asyncio.sleep(min(settings.hang_seconds / 4, 5))
        state = await health(url, admin_key, settings.hang_seconds)
        if state == "healthy":
            last_healthy = time.monotonic()
            has_started.set()
        elif state == "starting or paused":
            last_unready = time.monotonic()


async def _until_its_scheduler_is_stuck(config: Config, url: str, admin_key: str, has_started: asyncio.Event) -> None:
    """A paused scheduler answers /server_info between a sync's requests. One in a broken NCCL broadcast never does."""
    patience = max(config.sync.timeout_seconds, 2 * config.server.hang_seconds)
    await has_started.wait()
    async with client.new_session() as session:
        server = client.Client(url, url, session, admin_key)
        while True:
            try:
                await server.request("server_info", None, patience)
            except client.ServerSilent:
                return
            except RunError:  # the health checks judge any other failure
                pass
            await asyncio.sleep(min(config.server.hang_seconds / 4, 5))


async def health(url: str, admin_key: str, seconds: float) -> Literal["healthy", "starting or paused", "stuck"]:
    async with client.new_session() as session:
        server = client.Client(url, url, session, admin_key)
        ready = True
        try:
            await server.request("ready", None, seconds)
        except client.ServerSilent:
            return "stuck"
        except RunError:
            ready = False
        # Asked of an unready server too: after one failed health check it stays unready until another one succeeds.
        with contextlib.suppress(RunError):
            await server.request("health_generate", None, seconds)
            return "healthy"
        return "stuck" if ready else "starting or paused"


async def wait_for_server_info(url: str, admin_key: str, deadline: float) -> dict[str, Any]:
    """Asking for it changes nothing on a server that is in use."""
    async with client.new_session() as session:
        while True:
            try:
                return await client.Client(url, url, session, admin_key).get_json("server_info", 30)
            except client.WrongKey:
                raise RunError(f"{url} refuses the key; give both sides the same {client.ADMIN_KEY_VARIABLE}") from None
            except (client.ServerDown, client.ServerRefused) as error:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"{url} does not answer ({error}). Start it with `megatron-rl serve CONFIG --rehearsal --host "
                        "ADDRESS`, at an address that this node can reach, and check that no firewall blocks the port"
                    ) from None
            await asyncio.sleep(1)
