"""Chooses the server for each request, so that loads stay even and prefixes are found in a cache.

A group starts on the least loaded server. Each of its episodes then stays there, unless that server is far busier than
another, since moving costs a prefill of the whole context.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass

from megatron_rl.servers.server import Server

FAR_BUSIER = 1.5
LEAST_DIFFERENCE = 16  # in requests. A smaller one hardly changes how fast a GPU decodes


@dataclass
class Affinity:
    """Where the prefix of an episode, or of a group, is cached."""

    group: "Affinity | None" = None  # whose server an episode begins on
    server: Server | None = None
    number: int = 0  # picks one of the server's caches, where data-parallel attention gives it several
    has_asked: bool = False  # a first request goes with its group, however busy that makes the server

    def forget(self) -> None:
        self.server = None
        if self.group:
            self.group.forget()


class Router:
    def __init__(self, servers: list[Server], slots: int) -> None:
        """A server takes so many requests at once."""
        self.servers = servers
        self.slots = slots
        self.serving = asyncio.Event()
        self.placed: Counter[str] = Counter()

    @property
    def ready(self) -> list[Server]:
        return [server for server in self.servers if server.state == "ready"]

    def note_change(self) -> None:
        """Call when a server's state has changed."""
        if self.ready:
            self.serving.set()
        else:
            self.serving.clear()

    async def choose(self, affinity: Affinity) -> Server:
        while not self.serving.is_set():
            await self.serving.wait()
        least = min(self.ready, key=lambda server: server.load)
        server = self._home(affinity, least)
        if affinity.has_asked and self._is_far_busier(server, least):
            server = self._place(affinity, least)
        affinity.has_asked = True
        return server

    def _home(self, affinity: Affinity, least: Server) -> Server:
        if affinity.server and affinity.server.state == "ready":
            return affinity.server
        if not affinity.group:
            return self._place(affinity, least)
        affinity.server = self._home(affinity.group, least)
        affinity.number = affinity.group.number
        return affinity.server

    def _place(self, affinity: Affinity, server: Server) -> Server:
        affinity.server = server
        affinity.number = self.placed[server.name]
        self.placed[server.name] += 1
        return server

    def _is_far_busier(self, server: Server, least: Server) -> bool:
        is_full = server.load >= self.slots
        return server.load - least.load >= LEAST_DIFFERENCE and (is_full or server.load >= FAR_BUSIER * least.load)
