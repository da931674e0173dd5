"""The servers' side of a weight sync, driven over HTTP from the rollout process."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.client import ServerDown, ServerRefused
from megatron_rl.servers.fleet import Fleet
from megatron_rl.servers.memory_release import release_memory
from megatron_rl.servers.pause_limits import PauseLimits
from megatron_rl.servers.server import Server, State

STALLED = "a server stalled for half of sync.timeout_seconds; can it reach sync.address?"
STUCK = "it is stuck in a broken NCCL broadcast, from which only a restart frees it"


class SyncInterrupted(RunError):
    """This attempt failed. Servers stay paused until another one succeeds."""


class Member(NamedTuple):
    name: str
    incarnation: int
    tensor_size: int
    url: str = ""
    ranks: tuple[int, ...] = ()  # when colocated, the trainer's rank on the device of each of its ranks
    nccl: str | None = None  # its version, where that is known
    started_from: str | None = None  # the model's folder, if the job has started the server


class Announcement(NamedTuple):
    """A bucket that is about to be broadcast."""

    group: str
    shapes: dict[str, tuple[int, ...]]
    dtype: str
    completes: int | None  # the version, if this is its last bucket


class WeightReceiver:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.config = fleet.config
        self.members: dict[Server, int] = {}  # each with the incarnation that takes part
        self.calls: dict[Server, asyncio.Task[Any]] = {}
        self.unloading: set[asyncio.Task[None]] = set()
        self.leaving_unwatched: set[asyncio.Task[None]] = set()
        self.in_session = self.interrupted = False
        self.in_order = asyncio.Lock()
        self.pause_limits = PauseLimits(self.config)

    async def begin(self, session: bool, only_stale: bool = False) -> list[Member]:
        """Pauses every live server, or those that lack the weights. Generations in flight wait, and then go on."""
        if all(server.state == "down" for server in self.fleet.servers):
            self.fleet.may_start.set()
        await self.fleet.wait_for_any()
        self._choose_members(("stale",) if only_stale else ("stale", "ready"))
        self.interrupted = False
        await self.pause_limits.begin(self.members)
        for server in self.members:
            server.paused = True
        await self._all("pause_generation", {"mode": "in_place" if self.config.rollout.keep_cache else "retract"})
        await self._resume_memory("weights")
        if session:
            self.in_session = True
            await self._all("begin_weight_update", {})
        return [_as_member(server, incarnation) for server, incarnation in self.members.items()]

    async def join_groups(self, address: str, port: int, names: list[str], backend: str) -> None:
        """One for each sender, which is its rank 0."""
        async with self.in_order:
            sizes = [server.tensor_size for server in self.members]
            meeting = {"master_address": address, "master_port": port, "backend": backend, "world_size": 1 + sum(sizes)}
            for name in names:
                for server in self.members:
                    server.groups.append(name)
                bodies = [meeting | {"group_name": name, "rank_offset": 1 + sum(sizes[:i])} for i in range(len(sizes))]
                await self._all("init_weights_update_group", bodies, is_collective=True)

    async def leave_groups(self, names: Collection[str] | None = None) -> None:
        """Every server leaves these groups, or all of its own, while their senders close them."""
        await self._leave_groups(names, self.config.sync.timeout_seconds)

    async def load_broadcasts(self, buckets: list[Announcement]) -> None:
        """A server takes one at a time, in the order of these calls."""
        async with self.in_order:
            for group, shapes, dtype, completes in buckets:
                body: dict[str, Any] = {
                    "names": list(shapes),
                    "shapes": list(shapes.values()),
                    "dtypes": [dtype] * len(shapes),
                }
                body |= {"group_name": group, "load_format": "flattened_bucket"} | await self.marks(completes)
                await self._all("update_weights_from_distributed", body, is_collective=True)

    async def report(self, failures: dict[str, RunError]) -> None:
        """Of requests that the trainer's ranks have sent to the servers themselves."""
        for server, incarnation in self.members.items():
            if isinstance(failures.get(server.name), ServerDown) and server.incarnation == incarnation:
                server.fail(str(failures[server.name]))
        for name, failure in failures.items():
            raise SyncInterrupted(f"{name}: {failure}")

    async def marks(self, version: int | None) -> dict[str, Any]:
        """The last bucket names the version and flushes the prefix cache."""
        if version is None:
            return {"flush_cache": False}
        return {"flush_cache": not self.config.rollout.keep_cache, "weight_version": self.fleet.version_name(version)}

    async def load_folder(self, folder: str, version: int) -> None:
        # Without a format, a server that began with dummy weights would make up new ones.
        source = {"model_path": folder, "load_format": "auto"}
        await self._all("update_weights_from_disk", source | await self.marks(version))

    async def least_adapter_rank(self) -> int:
        """The highest that every server which has come up can serve."""
        return min(server.adapter_rank for server in self.fleet.servers if server.incarnation)

    async def load_adapter(self, folder: str, version: int) -> None:
        """Under a new name each time, so that generations in flight and their caches keep the adapter they have."""
        name = f"step-{version}-{secrets.token_hex(6)}"
        # An unload holds up the next load until its adapter's generations end, and a sync has paused those.
        kept = max(2, self.config.rollout.max_staleness + 1)
        await self._all("load_lora_adapter", {"lora_name": name, "lora_path": folder})
        for server in self.members:
            server.adapters = [*server.adapters, name]
            server.version = version
            if len(server.adapters) > kept:
                # The server waits for the generations that use it, so nothing here may wait for the server.
                self.unloading.add(task := asyncio.create_task(self._unload(server, server.adapters.pop(0))))
                task.add_done_callback(self.unloading.discard)

    async def unload_adapters(self) -> None:
        await asyncio.gather(*(self._unload(s, name, 10) for s in self.fleet.servers for name in s.adapters))

    async def _unload(self, server: Server, name: str, seconds: float | None = None) -> None:
        with contextlib.suppress(RuntimeError):  # it may have restarted, or the job may have ended
            await server.client.request("unload_lora_adapter", {"lora_name": name}, seconds)

    async def finish(self, version: int) -> None:
        if self.in_session:
            await self._all("end_weight_update", {})
            self.in_session = False
        await self._resume_memory("kv_cache", "cuda_graph")
        await self._all("continue_generation", {})
        self.pause_limits.end()
        for server in self.members:
            server.version = version
            server.paused = False
            if server.state != "down":
                server.become("ready")
        self.fleet.may_start.set()

    async def abandon(self, groups: Collection[str] = (), can_get_stuck: bool = False) -> None:
        """The members leave the `groups` of the failed attempt.

        Under NCCL a server that waits in a broken broadcast `can_get_stuck`, as SGLang has no way to abort it. It may
        even have answered, since the broadcast waits on its GPU. So any that does not leave promptly is restarted.
        """
        self.interrupted = True
        seconds = self.config.sync.timeout_seconds / (10 if can_get_stuck else 1)
        if can_get_stuck and self.calls:
            await asyncio.wait(self.calls.values(), timeout=seconds)
            for server, call in self.calls.items():
                if not call.done():
                    server.fail(STUCK)
        async with self.in_order:
            await asyncio.gather(*self.calls.values(), return_exceptions=True)
        await self._leave_groups(groups, seconds)
        if self.in_session:
            await asyncio.gather(*(self._tidy(server, "end_weight_update", {}) for server in self.members))
        self.in_session = False

    async def release_memory(self) -> None:
        await release_memory(self.fleet)

    def _choose_members(self, states: tuple[State, ...]) -> None:
        self.members = {server: server.incarnation for server in self.fleet.servers if server.state in states}

    async def _leave_groups(self, names: Collection[str] | None, seconds: float) -> None:
        async def leave(send: Callable[..., Awaitable[bytes]], groups: list[str]) -> None:
            with contextlib.suppress(RuntimeError):  # it is down, or the job has ended
                for name in groups:
                    with contextlib.suppress(ServerRefused):  # it has restarted since it joined
                        await send("destroy_weights_update_group", {"group_name": name}, seconds)

        leaving = []
        for server in self.fleet.servers:
            groups = [name for name in server.groups if names is None or name in names]
            server.groups = [name for name in server.groups if name not in groups]
            if server.state != "down":
                leaving.append(leave(server.call, groups))
            elif not server.launch:  # it may still run, and would then hold up the others on its node
                task = asyncio.create_task(leave(server.client.request, groups))
                self.leaving_unwatched.add(task)
                task.add_done_callback(self.leaving_unwatched.discard)
        await asyncio.gather(*leaving)

    async def _resume_memory(self, *tags: str) -> None:
        if any(server.launch and server.launch.colocated for server in self.members):
            await self._all("resume_memory_occupation", {"tags": tags})

    async def _all(self, path: str, body: dict[str, Any] | list[dict[str, Any]], is_collective: bool = False) -> None:
        """Raises at the first failure, since the others may be stuck in a broadcast that waits for that server."""
        if self.interrupted:
            raise SyncInterrupted("an earlier request has failed")
        try:
            if restarted := [s.name for s, incarnation in self.members.items() if s.incarnation != incarnation]:
                raise ServerDown(f"{restarted[0]} has restarted")
            bodies = body if isinstance(body, list) else [body] * len(self.members)
            self.calls = {
                server: asyncio.create_task(server.call(path, own, self.config.sync.timeout_seconds))
                for server, own in zip(self.members, bodies)
            }
            replies = asyncio.gather(*self.calls.values())
            replies.add_done_callback(lambda done: done.cancelled() or done.exception())
            # One stalled server holds up all in a collective. Under gloo, giving up early frees the others in time.
            await asyncio.wait([replies], timeout=self.config.sync.timeout_seconds / 2 if is_collective else None)
            if not replies.done():
                raise ServerDown(STALLED)
            replies.result()
        except (ServerDown, ServerRefused) as error:
            self.interrupted = True
            raise SyncInterrupted(f"{error}{self.pause_limits.explain(self.members)}") from None

    async def _tidy(self, server: Server, path: str, body: dict[str, Any]) -> None:
        with contextlib.suppress(RunError):
            await server.call(path, body, self.config.sync.timeout_seconds)


def _as_member(server: Server, incarnation: int) -> Member:
    ranks, started_from = (server.launch.ranks, server.model_path) if server.launch else ((), None)
    return Member(server.name, incarnation, server.tensor_size, server.client.url, ranks, server.nccl, started_from)
