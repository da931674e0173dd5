"""The fleet's side of a weight sync: it says which servers take part, and sends them no request until it has ended.

The trainer speaks to the servers itself (weight_client.py). A server is "ready" only once `end` has named its version.
"""

import asyncio
import contextlib
import time
from typing import Any, NamedTuple

from megatron_rl.runtime import log
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.threads import RunningTasks
from megatron_rl.servers.client import POLL_SECONDS, ServerDown
from megatron_rl.servers.fleet import Fleet
from megatron_rl.servers.launch.process import WATCHDOG_SECONDS
from megatron_rl.servers.server import Server

ADVICE = f"start it with --watchdog-timeout {WATCHDOG_SECONDS}, as the job and `megatron-rl serve` do by default"


class Member(NamedTuple):
    """One life of a server. After a restart it is another member."""

    name: str
    incarnation: int
    tensor_size: int
    url: str
    ranks: tuple[int, ...] = ()  # when colocated, the trainer's rank on the device of each of its ranks
    nccl: str | None = None  # its version, where that is known
    started_from: str | None = None  # the model's folder, or None for a server that the job has attached to
    why_no_shards: str | None = None  # if it must get the whole model


class Pause(NamedTuple):
    """One attempt at a sync."""

    members: list[Member]
    last_marks: dict[str, Any]  # for the request that completes the weights: their version, and what to do with caches

    @property
    def ranks(self) -> int:
        return sum(member.tensor_size for member in self.members)


class Pauses:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.servers = {server.name: server for server in fleet.servers}
        self.paused: list[Server] = []
        self.cache_kept_since: float | None = None  # such a pause goes on across attempts
        self.unloading = RunningTasks()
        self.trainers_turn = contextlib.ExitStack()

    async def begin(self, version: int, only_stale: bool) -> Pause:
        """Takes every live server, or only those that lack the weights."""
        fleet = self.fleet
        if all(server.state == "down" for server in fleet.servers):
            fleet.may_start.set()
        await fleet.wait_for_any()
        states = ("stale",) if only_stale else ("stale", "ready")
        self.paused = [server for server in fleet.servers if server.state in states]
        if fleet.config.rollout.keep_cache:
            self._require_patient_watchdogs()
            self.cache_kept_since = self.cache_kept_since or time.monotonic()
        for server in self.paused:
            server.may_generate.clear()
        marks = {"flush_cache": not fleet.config.rollout.keep_cache, "weight_version": fleet.version_name(version)}
        return Pause(list(map(_as_member, self.paused)), marks)

    async def end(self, members: list[Member], version: int, adapter: str | None) -> None:
        """The members hold this version now, with `adapter` if the sync has loaded one."""
        self.cache_kept_since = None
        for member in members:
            if await self.is_up(member):
                server = self.servers[member.name]
                server.version = version
                server.may_generate.set()
                if adapter:
                    self._use_adapter(server, adapter)
                server.become("ready")
        self.trainers_turn.close()
        self.fleet.may_start.set()

    async def is_up(self, member: Member) -> bool:
        server = self.servers[member.name]
        return server.incarnation == member.incarnation and server.state != "down"

    async def give_up_on(self, member: Member, reason: str) -> None:
        if await self.is_up(member):
            self.servers[member.name].fail(reason)

    async def explain_failure(self) -> str:
        """What to add to the message of a failed attempt."""
        paused_for = time.monotonic() - self.cache_kept_since if self.cache_kept_since else 0
        for server in self.paused:
            if server.state == "down" and server.watchdog_seconds < paused_for:
                return f"; {server.name} was paused for longer than its watchdog allows, so {ADVICE}"
        return ""

    async def least_adapter_rank(self) -> int:
        """The highest that every server which has come up can serve."""
        return min(server.adapter_rank for server in self.fleet.servers if server.incarnation)

    async def unload_adapters(self) -> None:
        await asyncio.gather(*(_unload(server, name, 10) for server in self.fleet.servers for name in server.adapters))

    async def release_memory(self) -> None:
        """Has colocated servers give their GPUs' memory to the trainer, until the next sync.

        Generations in flight are aborted, and the fleet goes on from their tokens afterwards. SGLang could hold them
        itself, but would lose their routes, and go on under their old adapter.
        """
        self.fleet.may_start.clear()  # a server that loaded during the trainer's turn would take the trainer's memory
        if loading := self._loading():
            log.info(f"the trainer waits for {', '.join(loading)} to start or end, since they share the GPUs")
        while self._loading():
            await asyncio.sleep(POLL_SECONDS)
        live = [server for server in self.fleet.servers if server.state != "down"]
        self.trainers_turn.enter_context(self.fleet.trainers_turns)
        for server in live:
            server.may_generate.clear()
            server.become("stale")  # so whatever is asked next brings on a sync
        await asyncio.gather(*(_release(server, self.fleet.config.sync.timeout_seconds) for server in live))

    def _require_patient_watchdogs(self) -> None:
        """Refuses a server that a single request of the sync could outlast."""
        for server in self.paused:
            if server.watchdog_seconds < self.fleet.config.sync.timeout_seconds:
                raise RunError(
                    f"{server.name} has a --watchdog-timeout of {server.watchdog_seconds:g} s, below "
                    "sync.timeout_seconds, so with rollout.keep_cache it could end itself during a weight sync; "
                    f"{ADVICE}"
                )

    def _loading(self) -> list[str]:
        return [server.name for server in self.fleet.servers if server.has_process and server.state == "down"]

    def _use_adapter(self, server: Server, name: str) -> None:
        # An unload holds up the next load until its adapter's generations end, and a sync has paused those.
        kept = max(2, self.fleet.config.rollout.max_staleness + 1)
        server.adapters.append(name)
        if len(server.adapters) > kept:
            # The server waits for the generations that use it, so nothing here may wait for the server.
            self.unloading.start(_unload(server, server.adapters.pop(0)))


def _as_member(server: Server) -> Member:
    member = Member(server.name, server.incarnation, server.tensor_size, server.client.url, nccl=server.nccl)
    member = member._replace(why_no_shards=server.why_no_shards)
    if server.launch:
        return member._replace(ranks=server.launch.ranks, started_from=str(server.model_path))
    return member


async def _unload(server: Server, name: str, seconds: float | None = None) -> None:
    with contextlib.suppress(RuntimeError):  # it may have restarted, or the job may have ended
        await server.client.request("unload_lora_adapter", {"lora_name": name}, seconds)


async def _interrupt(server: Server, seconds: float) -> None:
    """Returns once every generation has been answered. One that was still on its way needs a further abort."""
    deadline = time.monotonic() + seconds
    abort_at = 0.0
    while server.idleness.open:
        if time.monotonic() > deadline:
            server.fail("it did not abort its requests within sync.timeout_seconds")
        if time.monotonic() > abort_at:
            await server.call("abort_request", {"abort_all": True}, seconds)
            abort_at = time.monotonic() + POLL_SECONDS
        await asyncio.sleep(POLL_SECONDS / 50)


async def _release(server: Server, seconds: float) -> None:
    try:
        await _interrupt(server, seconds)
        await server.call("pause_generation", {"mode": "retract"}, seconds)
        await server.call("release_memory_occupation", {"tags": ["kv_cache", "cuda_graph", "weights"]}, seconds)
    except ServerDown:
        while server.has_process:  # its memory is free only once its supervisor has ended it
            await asyncio.sleep(POLL_SECONDS)
