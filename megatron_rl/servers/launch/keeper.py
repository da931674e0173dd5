"""Runs one node's server processes for a job of several nodes. The rollout process decides when they start and stop."""

import asyncio
import dataclasses
import secrets
import threading

from aiohttp import web

from megatron_rl.runtime import network
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.launch.process import ServerLaunch, ServerProcess
from megatron_rl.servers.server import POLL_SECONDS


class Keeper:
    """A small HTTP service in a thread of the node's first rank, so its servers end when that rank does.

    It needs the admin key, and starts nothing but the launches that it was given.
    """

    def __init__(self, launches: list[ServerLaunch], address: str, admin_key: str) -> None:
        self.launches = launches
        self.admin_key = admin_key
        self.processes: dict[int, ServerProcess] = {}
        self.listener = network.listen(address)
        self.closed = threading.Event()
        self.url = f"http://{network.host_and_port(address, self.listener.getsockname()[1])}"
        self.thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.closed.set()
        self.thread.join()

    async def _serve(self) -> None:
        application = web.Application()
        application.router.add_post("/{action:start|stop|wait}", self._handle)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, self.listener).start()
        while not self.closed.is_set():
            await asyncio.sleep(POLL_SECONDS)
        await runner.cleanup()
        await asyncio.gather(*(process.end() for process in self.processes.values()))

    async def _handle(self, request: web.Request) -> web.Response:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(offered, f"Bearer {self.admin_key}".encode(errors="replace")):
            raise web.HTTPUnauthorized
        body = await request.json()
        action = request.match_info["action"]
        index = body["index"]
        process = self.processes.get(body["index"])
        while action == "wait" and process and process.running:
            await asyncio.sleep(POLL_SECONDS)
        if action != "wait" and process:
            await process.end()
        return self._start(index, body["meeting"]) if action == "start" else web.json_response({})

    def _start(self, index: int, meeting: str | None) -> web.Response:
        launch = dataclasses.replace(self.launches[index], meeting=meeting)
        try:
            process = self.processes[index] = ServerProcess(launch, self.admin_key)
        except (OSError, RunError) as error:
            return web.json_response({"error": str(error)})
        return web.json_response({"url": process.url, "meeting": process.meeting})
