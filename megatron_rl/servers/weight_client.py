"""The requests of a weight sync, which the trainer's rank 0 sends straight to the servers.

Servers stay paused from `begin` until a `finish` succeeds, so none samples from a mix of two versions. The fleet hears
only of the beginning, the end, and a server that has stopped answering.
"""

import asyncio
import contextlib
import functools
import json
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp

from megatron_rl.config.schema import Config
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.threads import RunningTasks
from megatron_rl.runtime.workers import Method, Remote
from megatron_rl.servers.client import Client, ServerDown, ServerRefused, new_session
from megatron_rl.servers.pauses import Member, Pause, Pauses

STALLED = "a server stalled for half of sync.timeout_seconds; can it reach sync.address?"
STUCK = "it is stuck in a broken NCCL broadcast, from which only a restart frees it"
SLOW_REQUEST = 4  # times sync.timeout_seconds, for one that goes through all of a server's weights
EARLIER_MARKS = {"flush_cache": False}  # for every request but the one that completes the weights

type Body = dict[str, Any]


class SyncInterrupted(RunError):
    """This attempt failed. Servers stay paused until another one succeeds."""


class Announcement(NamedTuple):
    """A bucket that is about to be broadcast."""

    group: str
    shapes: dict[str, tuple[int, ...]]
    dtype: str
    is_last: bool


class WeightClient:
    pause: Pause

    def __init__(self, config: Config, admin_key: str, fleet: Remote[Pauses]) -> None:
        self.seconds = config.sync.timeout_seconds
        self.pause_mode = "in_place" if config.rollout.keep_cache else "retract"
        self.admin_key = admin_key
        self.fleet = fleet
        self.requests: dict[Member, asyncio.Task[bytes]] = {}  # the latest to each member
        self.unwatched = RunningTasks()
        self.adapter: str | None = None  # which this attempt has loaded
        self.in_session = False
        self.interrupted = False
        self.in_order = asyncio.Lock()

    @functools.cached_property
    def session(self) -> aiohttp.ClientSession:
        return new_session()  # which must be made on the event loop

    async def begin(self, version: int, in_buckets: bool = False, only_stale: bool = False) -> Pause:
        """Generations in flight wait, and go on after `finish`. SGLang must be told when buckets begin and end."""
        self.pause = await self._ask_fleet(Pauses.begin, version, only_stale)
        self.version = version
        self.adapter = None
        self.interrupted = False
        await self._to_all("pause_generation", {"mode": self.pause_mode})
        await self._resume_memory("weights")
        if in_buckets:
            await self.begin_session()
        return self.pause

    async def begin_session(self) -> None:
        self.in_session = True
        await self._to_all("begin_weight_update", {})

    async def end_session(self) -> None:
        if self.in_session:
            await self._to_all("end_weight_update", {})
            self.in_session = False

    async def call_loader(self, bodies: list[Body], is_slow: bool) -> None:
        await self._to_all(
            "update_weights_from_tensor", bodies, seconds=self.seconds * SLOW_REQUEST if is_slow else None
        )

    async def checksums(self) -> list[dict[str, str]]:
        """Of the parameters and buffers in each rank of each member."""
        body = {"action": "checksum", "selector": "target"}
        replies = await self._to_all("weights_checker", body, seconds=self.seconds * SLOW_REQUEST)
        checksums = []
        for member, reply in zip(self.pause.members, replies):
            by_rank = {rank["parallelism_info"][0]["tp_rank"]: rank["checksums"] for rank in json.loads(reply)["ranks"]}
            checksums += [by_rank[rank] for rank in range(member.tensor_size)]
        return checksums

    async def load_folder(self, folder: str) -> None:
        # Without a format, a server that began with dummy weights would make up new ones.
        source = {"model_path": folder, "load_format": "auto"}
        await self._to_all("update_weights_from_disk", source | self.pause.last_marks)

    async def load_adapter(self, folder: str) -> None:
        """Under a new name each time, so that generations in flight and their caches keep the adapter they have."""
        self.adapter = f"step-{self.version}-{secrets.token_hex(6)}"
        await self._to_all("load_lora_adapter", {"lora_name": self.adapter, "lora_path": folder})

    async def join_groups(self, address: str, port: int, names: list[str], backend: str) -> None:
        """One for each sender, which is its rank 0."""
        async with self.in_order:
            sizes = [member.tensor_size for member in self.pause.members]
            meeting = {"master_address": address, "master_port": port, "backend": backend, "world_size": 1 + sum(sizes)}
            for name in names:
                bodies = [meeting | {"group_name": name, "rank_offset": 1 + sum(sizes[:i])} for i in range(len(sizes))]
                await self._to_all("init_weights_update_group", bodies, is_collective=True)

    async def load_broadcasts(self, buckets: list[Announcement]) -> None:
        """A server takes one at a time, in the order of these calls."""
        async with self.in_order:
            for group, shapes, dtype, is_last in buckets:
                body: Body = {"names": list(shapes), "shapes": list(shapes.values()), "dtypes": [dtype] * len(shapes)}
                body |= {"group_name": group, "load_format": "flattened_bucket"}
                body |= self.pause.last_marks if is_last else EARLIER_MARKS
                await self._to_all("update_weights_from_distributed", body, is_collective=True)

    async def leave_groups(self, members: list[Member], names: Sequence[str], seconds: float | None = None) -> None:
        """Call while the groups' senders close them."""

        async def leave(member: Member, is_watched: bool) -> None:
            send = self._post if is_watched else self._request
            with contextlib.suppress(RuntimeError):  # it is down, or the job has ended
                for name in names:
                    with contextlib.suppress(ServerRefused):  # it has never joined, or has restarted since
                        await send(member, "destroy_weights_update_group", {"group_name": name}, seconds)

        leaving = []
        for member in members:
            if await self._ask_fleet(Pauses.is_up, member):
                leaving.append(leave(member, is_watched=True))
            elif not member.started_from:  # it may still run, and would then hold up the others on its node
                self.unwatched.start(leave(member, is_watched=False))
        await asyncio.gather(*leaving)

    async def report(self, failures: dict[Member, RunError]) -> None:
        """Of requests that other ranks have sent."""
        for member, failure in failures.items():
            if isinstance(failure, ServerDown):
                await self._ask_fleet(Pauses.give_up_on, member, str(failure))
        for member, failure in failures.items():
            raise SyncInterrupted(f"{member.name}: {failure}")

    async def finish(self) -> None:
        await self.end_session()
        await self._resume_memory("kv_cache", "cuda_graph")
        await self._to_all("continue_generation", {})
        await self._ask_fleet(Pauses.end, self.pause.members, self.version, self.adapter)

    async def abandon(self, groups: Sequence[str] = (), can_get_stuck: bool = False) -> None:
        """The members leave the `groups` of the failed attempt.

        Under NCCL a server that waits in a broken broadcast `can_get_stuck`, as SGLang has no way to abort it. It may
        even have answered, since the broadcast waits on its GPU. So any that does not leave promptly is restarted.
        """
        self.interrupted = True
        seconds = self.seconds / 10 if can_get_stuck else self.seconds
        if can_get_stuck and self.requests:
            await asyncio.wait(self.requests.values(), timeout=seconds)
            for member, request in self.requests.items():
                if request.cancel():
                    await self._ask_fleet(Pauses.give_up_on, member, STUCK)
        async with self.in_order:
            await asyncio.gather(*self.requests.values(), return_exceptions=True)
        await self.leave_groups(self.pause.members, groups, seconds)
        if self.in_session:
            endings = [self._post(member, "end_weight_update", {}) for member in self.pause.members]
            await asyncio.gather(*endings, return_exceptions=True)
        self.in_session = False

    async def close(self) -> None:
        await self.session.close()

    async def _resume_memory(self, *tags: str) -> None:
        if any(member.ranks for member in self.pause.members):  # they are colocated
            await self._to_all("resume_memory_occupation", {"tags": tags})

    async def _to_all(
        self, path: str, body: Body | list[Body], is_collective: bool = False, seconds: float | None = None
    ) -> list[bytes]:
        """Raises at the first failure, since the others may be stuck in a broadcast that waits for that server."""
        if self.interrupted:
            raise SyncInterrupted("an earlier request has failed")
        members = self.pause.members
        bodies = body if isinstance(body, list) else [body] * len(members)
        posts = [asyncio.create_task(self._post(member, path, each, seconds)) for member, each in zip(members, bodies)]
        self.requests = dict(zip(members, posts))
        replies = asyncio.gather(*posts)
        replies.add_done_callback(lambda done: done.cancelled() or done.exception())
        # One stalled server holds up all in a collective. Under gloo, giving up early frees the others in time.
        await asyncio.wait([replies], timeout=self.seconds / 2 if is_collective else None)
        try:
            if not replies.done():
                raise ServerDown(STALLED)
            return replies.result()
        except (ServerDown, ServerRefused, asyncio.CancelledError) as error:  # `abandon` cancels those that are stuck
            self.interrupted = True
            raise SyncInterrupted(f"{error}{await self._ask_fleet(Pauses.explain_failure)}") from None

    async def _post(self, member: Member, path: str, body: Body, seconds: float | None = None) -> bytes:
        """Any failure but a refusal takes the server down."""
        request = asyncio.create_task(self._request(member, path, body, seconds))
        try:
            # A node that is lost closes no connection, but the fleet hears of it.
            while not request.done():
                await asyncio.wait([request], timeout=1)
                if not request.done() and not await self._ask_fleet(Pauses.is_up, member):
                    raise ServerDown(f"{member.name} went down")
            return request.result()
        except ServerDown as error:
            await self._ask_fleet(Pauses.give_up_on, member, str(error))
            raise
        finally:
            request.cancel()

    async def _request(self, member: Member, path: str, body: Body, seconds: float | None) -> bytes:
        client = Client(member.name, member.url, self.session, self.admin_key)
        return await client.request(path, body, seconds or self.seconds)

    async def _ask_fleet[**P, T](self, method: Method[Pauses, P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self.fleet.call(method, *args, **kwargs))
