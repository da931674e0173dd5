"""Weights for colocated servers. NCCL cannot join two ranks on one card, so each server rank maps a trainer's copy."""

import asyncio
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Future
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from megatron_rl.config.schema import Config
from megatron_rl.policy.weights.shards import Bucket
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.threads import in_thread
from megatron_rl.runtime.world import World
from megatron_rl.servers.client import Client, new_session
from megatron_rl.servers.pauses import Member, Pause
from megatron_rl.servers.weight_client import EARLIER_MARKS, WeightClient
from megatron_rl.sync.loader_calls import as_payload
from megatron_rl.sync.weight_sync import Transport

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


class SharedMemory(Transport):
    """Each bucket goes from its sender to every GPU. From there on, each server's own ranks feed it."""

    sends_buckets = True

    def __init__(self, client: LeadersWorker[WeightClient], model: "Model", config: Config, admin_key: str) -> None:
        super().__init__(client)
        self.model = model
        self.admin_key = admin_key
        self.on_gpu = self.world.device.type == "cuda"
        self.plan = model.served.planner.for_sync(config.sync.bucket_bytes(self.on_gpu), config.sync.senders_per_stage)
        # The other ranks wait in a collective meanwhile, and must not time out first.
        self.seconds = min(config.sync.timeout_seconds, config.run.timeout_seconds / 2)

    def send(self, pause: Pause) -> int:
        handovers = self.handovers(pause.members)
        for buckets in self.model.served_rounds(self.plan):
            for bucket in buckets:
                copy = self._copy_on_every_rank(bucket)  # while the servers load the one before
                fields = {"load_format": "flattened_bucket"} | (pause.last_marks if bucket.is_last else EARLIER_MARKS)
                for handover in handovers:
                    handover.load(functools.partial(_payload, copy), fields)
        report_failures(self.client, handovers)
        return self.model.served.planner.nbytes * pause.ranks

    def handovers(self, members: list[Member]) -> list["Handover"]:
        """To the servers beside this rank."""
        beside = [member for member in members if self.world.rank in member.ranks]
        return [Handover(self.world, member, self.admin_key, self.seconds) for member in beside]

    def _copy_on_every_rank(self, bucket: Bucket) -> Bucket:
        flat = bucket.flat.clone() if self.world.rank == bucket.owner else bucket.flat.new_empty(bucket.size)
        dist.broadcast(flat.view(torch.uint8), bucket.owner)
        if self.on_gpu:
            torch.cuda.synchronize()
        return dataclasses.replace(bucket, flat=flat)


class Handover:
    """The ranks that share devices with one server. The first of them collects their handles and sends the request."""

    def __init__(self, world: World, member: Member, admin_key: str, seconds: float) -> None:
        self.world = world
        self.member = member
        self.admin_key = admin_key
        self.seconds = seconds
        self.first, *self.others = dict.fromkeys(member.ranks)
        self.loading: Future[None] | None = None
        self.in_use: object = None  # what holds the memory that the server is reading

    def load(self, payload_for: Callable[[int], str], fields: dict[str, Any]) -> None:
        """`payload_for` takes one of the server's ranks, and holds the memory that its result refers to.

        Does nothing after a failure, since a handle that nobody opens keeps its memory for ever.
        """
        if self.wait():
            return
        self.in_use = payload_for
        ranks = self.member.ranks
        payloads = {place: payload_for(place) for place, rank in enumerate(ranks) if rank == self.world.rank}
        if self.world.rank != self.first:
            dist.send_object_list([payloads], self.first, self.world.control)
            return
        for rank in self.others:
            payloads |= self._receive(rank)
        body = {"serialized_named_tensors": [payloads[place] for place in range(len(ranks))]}
        self.loading = in_thread(lambda: asyncio.run(self._post(body | fields)))

    def wait(self) -> RunError | None:
        """For the latest bucket. All of the server's ranks learn of a failure."""
        if self.world.rank == self.first:
            failure = self._failure()
            for rank in self.others:
                dist.send_object_list([failure], rank, self.world.control)
        else:
            failure = self._receive(self.first)
        self.in_use = None
        return failure

    def _failure(self) -> RunError | None:
        try:
            return self.loading.result() if self.loading else None
        except RunError as error:
            return error

    def _receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, rank, self.world.control)
        return box[0]

    async def _post(self, body: dict[str, Any]) -> None:
        async with new_session() as session:
            client = Client(self.member.name, self.member.url, session, self.admin_key)
            await client.request("update_weights_from_tensor", body, self.seconds)


def report_failures(client: LeadersWorker[WeightClient], handovers: list[Handover]) -> None:
    """Every rank calls this after its last `load`. It raises on all if any server has failed."""
    outcomes = client.world.all_gather({handover.member: handover.wait() for handover in handovers})
    client.ask(WeightClient.report, {member: error for each in outcomes for member, error in each.items() if error})


def _payload(bucket: Bucket, _rank: int) -> str:
    rows = []
    start = 0
    for name, tensor in bucket.tensors().items():
        place = {"start_idx": start, "end_idx": start + tensor.nbytes, "numel": tensor.nbytes}
        rows.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **place))
        start += tensor.nbytes
    flat = bucket.flat.view(torch.uint8)
    content = {"flattened_tensor": flat if flat.is_cuda else flat.clone(), "metadata": rows}
    return as_payload(content, flat.is_cuda)
