"""The servers' side of a weight sync, driven over HTTP from the rollout process."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.client import ServerDown, ServerRefused
from megatron_rl.servers.fleet import Fleet
from megatron_rl.servers.server import Server


class SyncInterrupted(RunError):
    """This attempt failed. Servers stay paused until another one succeeds."""


class Member(NamedTuple):
    name: str
    incarnation: int
    tensor_size: int
    devices: range | None
    nccl: str | None = None  # its version, where that is known


class WeightReceiver:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.config = fleet, fleet.config
        self.members: list[Server] = []
        self.calls: list[asyncio.Task[Any]] = []
        self.in_session = False
        self.group_name: str | None = None

    async def begin(self, session: bool) -> list[Member]:
        """Pauses every live server. Generations in flight wait, and go on under the new weights."""
        await self.fleet.wait_for_any()
        self.members = [server for server in self.fleet.servers if server.state != "down"]
        for server in self.members:
            server.paused = True
        await self._all("pause_generation", {"mode": "in_place" if self.config.rollout.keep_cache else "retract"})
        await self._memory("resume", ["weights"])
        if session:
            self.in_session = True
            await self._all("begin_weight_update", {})
        return [
            Member(s.name, s.incarnation, s.tensor_size, s.launch.devices if s.launch else None, s.nccl)
            for s in self.members
        ]

    async def join_group(self, address: str, port: int, name: str, backend: str) -> None:
        await self.leave_group()
        self.group_name = name
        sizes = [server.tensor_size for server in self.members]
        group = {"master_address": address, "master_port": port, "group_name": name, "backend": backend}
        await self._all(
            "init_weights_update_group",
            lambda i: group | {"world_size": 1 + sum(sizes), "rank_offset": 1 + sum(sizes[:i])},
        )

    async def leave_group(self) -> None:
        if self.group_name:
            await self._tidy("destroy_weights_update_group", {"group_name": self.group_name})
        self.group_name = None

    async def load_broadcast(self, shapes: dict[str, tuple[int, ...]], dtype: str, version: int | None) -> None:
        bucket = {"names": list(shapes), "shapes": list(shapes.values()), "dtypes": [dtype] * len(shapes)}
        body = bucket | {"group_name": self.group_name, "load_format": "flattened_bucket"} | self._marks(version)
        await self._all("update_weights_from_distributed", body)

    async def load_tensors(self, payloads: list[list[str]], version: int | None) -> None:
        """One payload for each tensor rank of each member."""
        body = {"load_format": "flattened_bucket"} | self._marks(version)
        await self._all("update_weights_from_tensor", lambda i: body | {"serialized_named_tensors": payloads[i]})

    async def load_folder(self, folder: str, version: int) -> None:
        # Without a format, a server that began with dummy weights would make up new ones.
        source = {"model_path": folder, "load_format": "auto"}
        await self._all("update_weights_from_disk", source | self._marks(version))

    async def finish(self, version: int) -> None:
        if self.in_session:
            await self._all("end_weight_update", {})
            self.in_session = False
        await self._memory("resume", ["kv_cache", "cuda_graph"])
        await self._all("continue_generation", {})
        for server in self.members:
            server.version, server.paused = version, False
            if server.state != "down":
                server.become("ready")

    async def abandon(self) -> None:
        await asyncio.gather(*self.calls, return_exceptions=True)
        if self.in_session:
            await self._tidy("end_weight_update", {})
        self.in_session = False
        await self.leave_group()

    async def release_memory(self) -> None:
        self.members = [server for server in self.fleet.servers if server.state != "down"]
        for server in self.members:
            server.become("stale")  # so whatever is asked next brings on a sync
        with contextlib.suppress(SyncInterrupted):
            await self._all("pause_generation", {"mode": "retract"})
            await self._memory("release", ["kv_cache", "cuda_graph", "weights"])
        for result in await asyncio.gather(*self.calls, return_exceptions=True):
            if isinstance(result, ServerRefused):
                raise result

    def _marks(self, version: int | None) -> dict[str, Any]:
        """The last bucket names the version and flushes the prefix cache."""
        if version is None:
            return {"flush_cache": False}
        return {"flush_cache": not self.config.rollout.keep_cache, "weight_version": self.fleet.version_name(version)}

    async def _memory(self, action: str, tags: list[str]) -> None:
        if any(server.launch and server.launch.colocated for server in self.members):
            await self._all(f"{action}_memory_occupation", {"tags": tags})

    async def _all(self, path: str, body: dict[str, Any] | Callable[[int], dict[str, Any]]) -> None:
        """Raises at the first failure, since the others may be stuck in a broadcast that waits for that server."""
        self.calls = [
            asyncio.create_task(
                server.call(path, body(i) if callable(body) else body, self.config.sync.timeout_seconds)
            )
            for i, server in enumerate(self.members)
        ]
        try:
            await asyncio.gather(*self.calls)
        except (ServerDown, ServerRefused) as error:
            raise SyncInterrupted(str(error)) from None

    async def _tidy(self, path: str, body: dict[str, Any]) -> None:
        calls = (server.call(path, body, self.config.sync.timeout_seconds) for server in self.members)
        await asyncio.gather(*calls, return_exceptions=True)
