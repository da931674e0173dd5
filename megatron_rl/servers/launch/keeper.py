"""In a job of several nodes, each node's keeper runs its server processes when the rollout process says so."""

import asyncio
import dataclasses
import json
import secrets
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

from megatron_rl.config.schema import Config
from megatron_rl.runtime import network
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.client import POLL_SECONDS, Client, new_session
from megatron_rl.servers.launch.process import ServerLaunch, ServerProcess

REQUEST_SECONDS = 300  # a keeper shares its process with a trainer, which may be busy

type Launch = ServerLaunch | KeptLaunch
type Target = str | Launch  # a URL to attach to, or how to start a server
type Process = ServerProcess | KeptServer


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
        process = self.processes.get(index)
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


@dataclass
class KeptLaunch:
    config: Config
    keepers: list[str]  # the URL of each of the server's nodes, in the order of its ranks
    index: int  # of the launch among each keeper's
    log_files: list[Path]  # one for each node
    colocated: bool
    ranks: tuple[int, ...]

    async def start(self, admin_key: str) -> "KeptServer":
        server = KeptServer(self, admin_key)
        try:
            await server.start()
        except BaseException:
            await server.end()
            raise
        return server


class KeptServer:
    """A server as the rollout process drives it through its keepers. It runs only as long as all of its parts do."""

    def __init__(self, launch: KeptLaunch, admin_key: str) -> None:
        self.launch = launch
        self.session = new_session()
        self.url = ""
        self.keepers = [Client(f"the node at {url}", url, self.session, admin_key) for url in launch.keepers]
        self.endings: list[asyncio.Task[Any]] = []
        self.ended_parts: list[int] = []

    @property
    def running(self) -> bool:
        return not any(ending.done() for ending in self.endings)

    @property
    def log_file(self) -> Path:
        """Of the part that ended first, which is the likeliest cause of the others' end."""
        return self.launch.log_files[self.ended_parts[0] if self.ended_parts else 0]

    async def start(self) -> None:
        meeting = None  # which the first node chooses
        for part, keeper in enumerate(self.keepers):
            body = {"index": self.launch.index, "meeting": meeting}
            reply = json.loads(await keeper.request("start", body, REQUEST_SECONDS))
            if "error" in reply:
                raise RunError(f"on {keeper.name}: {reply['error']}")
            self.url = self.url or reply["url"]
            meeting = reply["meeting"]
            self.endings.append(asyncio.create_task(self._wait_for(part)))

    async def end(self) -> None:
        for ending in self.endings:
            ending.cancel()
        stops = [keeper.request("stop", {"index": self.launch.index}, REQUEST_SECONDS) for keeper in self.keepers]
        await asyncio.gather(*stops, *self.endings, return_exceptions=True)
        await self.session.close()

    async def _wait_for(self, part: int) -> None:
        await self.keepers[part].request("wait", {"index": self.launch.index}, None)
        self.ended_parts.append(part)
