"""Commands for our loader in the servers' ranks (servers/extensions/), and the store in which it answers.

The ranks of all the servers are numbered in one row, and are called receivers.
"""

import base64
import json
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.servers.extensions.megatron_rl_loader.link import CLOSED, DONE, FAILURE, encoded
from megatron_rl.servers.extensions.megatron_rl_loader.survey import WrongPrecision
from megatron_rl.servers.launch.process import LOADER
from megatron_rl.servers.pauses import Member
from megatron_rl.servers.weight_client import EARLIER_MARKS, SyncInterrupted, WeightClient
from megatron_rl.sync.broadcast_group import Meeting
from megatron_rl_patches import megatron_pickle

FIELDS = {"load_format": LOADER, "selector": "target"}  # a draft model would run each command a second time


class LoaderCalls:
    """Any rank can make a payload. Only rank 0 has the store, and calls the other methods."""

    def __init__(
        self, client: LeadersWorker[WeightClient], members: list[Member], meeting: Meeting, store: Any, seconds: float
    ) -> None:
        self.client = client
        self.members = members
        self.store = store
        self.places = [(member, rank) for member in members for rank in range(member.tensor_size)]
        self.common = {"address": meeting.address, "port": meeting.port, "label": meeting.label, "seconds": seconds}
        self.commands_sent = 0  # to each receiver
        self.is_closed = False

    def payload(self, receiver: int, command: dict[str, Any], data: Tensor | None = None) -> str:
        data = torch.zeros(1, dtype=torch.uint8) if data is None else data
        return as_payload([(json.dumps(self.common | command | {"receiver": receiver}), data)], data.is_cuda)

    def call(self, command: dict[str, Any], marks: dict[str, Any] = EARLIER_MARKS, is_slow: bool = False) -> None:
        """Returns once every receiver has carried it out."""
        if self.is_closed:
            raise SyncInterrupted("this attempt was given up")
        payloads: dict[Member, list[str]] = {member: [] for member in self.members}
        for receiver, (member, _) in enumerate(self.places):
            payloads[member].append(self.payload(receiver, command))
        bodies = [FIELDS | marks | {"serialized_named_tensors": each} for each in payloads.values()]
        self.client.call(WeightClient.call_loader, bodies, is_slow).result()
        self.require_done(1)

    def require_done(self, commands: int) -> None:
        """SGLang reports success whatever the loader has met."""
        self.commands_sent += commands
        if self.store.add(DONE, 0) != self.commands_sent * len(self.places):
            self.raise_any_failure()
            raise SyncInterrupted("a server's loader did not answer; can it reach sync.address?")

    def raise_any_failure(self) -> None:
        if not self.store.check([FAILURE]):
            return
        receiver, _, problem = self.store.get(FAILURE).decode(errors="replace").partition(" ")
        member, rank = self.places[int(receiver)]
        kind, _, detail = problem.partition(": ")
        if kind == WrongPrecision.__name__:
            raise RunError(f"{member.name}: {detail[:500]}; start it with `megatron-rl serve` and this server.weights")
        raise SyncInterrupted(f"the loader failed in rank {rank} of {member.name}: {problem[:500]}")

    def put(self, key: str, value: Any) -> None:
        self.store.set(key, encoded(value))

    def results(self, kind: str) -> list[bytes]:
        """Each receiver's, still encoded."""
        return [self.store.get(f"{kind}/{receiver}") for receiver in range(len(self.places))]

    def close(self) -> None:
        """Every receiver then leaves its process group, even one that is waiting for shards."""
        self.is_closed = True
        self.store.set(CLOSED, "")


def as_payload(content: Any, on_gpu: bool) -> str:
    """A tensor travels as a CUDA IPC handle, or on CPU as its values."""
    return base64.b64encode(ForkingPickler.dumps(content) if on_gpu else megatron_pickle.dumps(content)).decode()
