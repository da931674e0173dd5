"""How long each server survives a pause that keeps its cache, which SGLang's watchdog takes for a hang."""

import asyncio
import contextlib
import math
import time
from collections.abc import Collection

from megatron_rl.config.schema import Config
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.launch.process import WATCHDOG_SECONDS
from megatron_rl.servers.server import Server

ADVICE = f"start it with --watchdog-timeout {WATCHDOG_SECONDS}, as the job and `megatron-rl serve` do by default"


class PauseLimits:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.seconds: dict[tuple[Server, int], float] = {}  # by server and incarnation
        self.paused_since: float | None = None

    async def begin(self, servers: Collection[Server]) -> None:
        """Refuses a server that a single request of the sync could outlast. The pause goes on across attempts."""
        if not self.config.rollout.keep_cache:
            return
        await asyncio.gather(*map(self._ask, servers))
        for server in servers:
            if self._limit(server) < self.config.sync.timeout_seconds:
                raise RunError(
                    f"{server.name} has a --watchdog-timeout of {self._limit(server):g} s, below sync.timeout_seconds, "
                    f"so with rollout.keep_cache it could end itself during a weight sync; {ADVICE}"
                )
        self.paused_since = self.paused_since or time.monotonic()

    def end(self) -> None:
        self.paused_since = None

    def explain(self, servers: Collection[Server]) -> str:
        """What to add to the message of a failed attempt."""
        paused_for = time.monotonic() - self.paused_since if self.paused_since else 0
        for server in servers:
            if server.state == "down" and self._limit(server) < paused_for:
                return f"; {server.name} was paused for longer than its watchdog allows, so {ADVICE}"
        return ""

    def _limit(self, server: Server) -> float:
        return self.seconds.get((server, server.incarnation), math.inf)

    async def _ask(self, server: Server) -> None:
        life = (server, server.incarnation)
        if life not in self.seconds:
            with contextlib.suppress(RunError):  # the pause that follows finds out what is wrong with it
                self.seconds[life] = (await server.client.server_info()).get("watchdog_timeout") or math.inf
