"""A server whose processes the keepers of its nodes run, as the rollout process starts and stops it."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.config.schema import Config
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.client import Client, new_session

REQUEST_SECONDS = 300  # a keeper shares its process with a trainer, which may be busy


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
    """It runs only as long as all of its parts do."""

    def __init__(self, launch: KeptLaunch, admin_key: str) -> None:
        self.index = launch.index
        self.session = new_session()
        self.url = ""
        self.keepers = [Client(f"the node at {url}", url, self.session, admin_key) for url in launch.keepers]
        self.endings: list[asyncio.Task[Any]] = []
        self.log_files = launch.log_files
        self.ended_parts = list[int]()

    @property
    def running(self) -> bool:
        return not any(ending.done() for ending in self.endings)

    @property
    def log_file(self) -> Path:
        """Of the part that ended first, which is the likeliest cause of the others' end."""
        return self.log_files[self.ended_parts[0] if self.ended_parts else 0]

    async def start(self) -> None:
        meeting = None  # which the first node chooses
        for part, keeper in enumerate(self.keepers):
            reply = json.loads(
                await keeper.request("start", {"index": self.index, "meeting": meeting}, REQUEST_SECONDS)
            )
            if "error" in reply:
                raise RunError(f"on {keeper.name}: {reply['error']}")
            self.url = self.url or reply["url"]
            meeting = reply["meeting"]
            self.endings.append(asyncio.create_task(self._wait_for(part)))

    async def end(self) -> None:
        for ending in self.endings:
            ending.cancel()
        stops = [keeper.request("stop", {"index": self.index}, REQUEST_SECONDS) for keeper in self.keepers]
        await asyncio.gather(*stops, *self.endings, return_exceptions=True)
        await self.session.close()

    async def _wait_for(self, part: int) -> None:
        await self.keepers[part].request("wait", {"index": self.index}, None)
        self.ended_parts.append(part)
