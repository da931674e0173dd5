"""The trainer's side of a weight sync: by broadcast, by shared memory or through a folder."""

import base64
import logging
import secrets
import socket
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from megatron_rl.config.schema import Config
from megatron_rl.policy.weights import Bucket
from megatron_rl.runtime.errors import InputError, RolloutFailed, RunError
from megatron_rl.runtime.network import own_address_towards
from megatron_rl.runtime.workers import Worker
from megatron_rl.runtime.world import in_thread
from megatron_rl.servers.cuda_libraries import nccl_version
from megatron_rl.servers.server_process import LOOPBACK
from megatron_rl.servers.server_python import require_same_nccl
from megatron_rl.servers.weight_receiver import Member, SyncInterrupted
from megatron_rl_patches import megatron_pickle

if TYPE_CHECKING:
    from megatron_rl.policy.engine import Engine

log = logging.getLogger("megatron_rl")
MAX_ATTEMPTS = 5


class WeightSender:
    """Every rank calls `sync`. After a failure rank 0 sends nothing more but keeps gathering, so no rank hangs."""

    def __init__(self, engine: "Engine", config: Config, worker: Worker | None, colocated: bool) -> None:
        self.engine, self.world, self.config, self.worker = engine, engine.world, config, worker
        self.colocated, self.on_gpu = colocated, engine.world.device.type == "cuda"
        self.bucket_bytes = config.sync.bucket_bytes(self.on_gpu)
        self.folder = Path(config.run.dir).resolve() / "weights-in-transit"
        self.members: list[Member] = []
        self.group: BroadcastGroup | None = None
        self.problem: RunError | None = None

    def sync(self, version: int) -> None:
        by_folder = self.config.sync.method == "folder"
        send = self._send_folder if by_folder else self._send_shared if self.colocated else self._send_broadcast
        for _ in range(MAX_ATTEMPTS):
            self.problem = None
            self._make_room(keep_weights=True)
            self.members = self.world.on_leader(lambda: self._ask("begin", not by_folder)) or []
            send(version)
            self._make_room(keep_weights=False)
            self.world.on_leader(lambda: self._ask("finish", version))
            if (problem := self.world.broadcast(self.problem)) is None:
                return
            if not isinstance(problem, SyncInterrupted):
                raise RolloutFailed(str(problem))
            self.world.on_leader(self._abandon)
        raise RolloutFailed(f"the weight sync failed {MAX_ATTEMPTS} times: {problem}{self._nccl_hint()}")

    def _nccl_hint(self) -> str:
        by_nccl = self.on_gpu and not self.colocated and self.config.sync.method == "broadcast"
        if not by_nccl or all(member.nccl for member in self.members):
            return ""
        return f". Servers must have the trainer's NCCL version, {nccl_version()}; sync.method=folder needs no NCCL"

    def _make_room(self, keep_weights: bool) -> None:
        if self.colocated:
            self.engine.offload(keep_weights)
            self.world.barrier()  # servers allocate on every rank's GPU as soon as rank 0 asks

    def _ask(self, method: str, *arguments: Any) -> Any:
        assert self.worker
        worker = self.worker
        return self._attempt(lambda: worker.call("weights", method, *arguments).result())

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return None if self.problem else action()
        except RunError as error:
            self.problem = error
            return None

    def _abandon(self) -> None:
        log.warning(f"the weight sync was interrupted and starts again: {self.problem}")
        if self.group:
            self.group.close()
        self.group = self.problem = None
        self._ask("abandon")

    def _version_if_last(self, bucket: Bucket, version: int) -> int | None:
        return version if bucket.is_last else None

    def _send_broadcast(self, version: int) -> None:
        def transfer(bucket: Bucket) -> None:
            assert self.group and self.worker
            arguments = (
                bucket.shapes,
                str(bucket.flat.dtype).removeprefix("torch."),
                self._version_if_last(bucket, version),
            )
            self.group.broadcast(bucket.flat, self.worker.call("weights", "load_broadcast", *arguments))

        def connect() -> None:
            assert self.worker
            if self.group is None or self.group.members != self.members:
                self.group = BroadcastGroup(self.config, self.world.device, self.members, self.worker)

        self.world.on_leader(lambda: self._attempt(connect))
        sending: futures.Future[Any] | None = None
        for bucket in self.engine.buckets(self.bucket_bytes, buffers=2):  # gathered while the one before travels
            if self.world.is_leader:
                if sending:
                    sending.result()
                sending = in_thread(lambda bucket=bucket: self._attempt(lambda: transfer(bucket)))  # type: ignore[misc]
        self.world.on_leader(lambda: sending and sending.result())

    def _send_shared(self, version: int) -> None:
        """NCCL cannot join two ranks on one card, so each server rank maps the copy on its own GPU."""
        for bucket in self.engine.buckets(self.bucket_bytes):
            if self.on_gpu:
                bucket = Bucket(bucket.shapes, self._own_copy(bucket), bucket.is_last)
                # A handle that no server opens would keep its memory for ever.
                readers = [] if self.problem else [device for m in self.members for device in m.devices or ()]
                is_read = self.world.rank in self.world.broadcast(readers)
                by_device = self.world.all_gather(_payload(bucket) if is_read else "")
            if self.world.is_leader:
                payloads = [
                    [by_device[device] for device in member.devices or ()]
                    if self.on_gpu
                    else [_payload(bucket)] * member.tensor_size
                    for member in self.members
                ]
                self._ask("load_tensors", payloads, self._version_if_last(bucket, version))
            self.world.barrier()  # the memory must stay as it is until the servers have read it

    def _own_copy(self, bucket: Bucket) -> torch.Tensor:
        flat = bucket.flat.clone() if self.world.is_leader else bucket.flat.new_empty(bucket.size)
        dist.broadcast(flat, 0)
        torch.cuda.synchronize()
        return flat

    def _send_folder(self, version: int) -> None:
        self.engine.export(self.folder)
        self.world.on_leader(lambda: self._ask("load_folder", str(self.folder), version))


def _payload(bucket: Bucket) -> str:
    """A CUDA IPC handle, or on CPU the values themselves."""
    rows, start = [], 0
    for name, tensor in bucket.tensors().items():
        place = {"start_idx": start, "end_idx": start + tensor.nbytes, "numel": tensor.nbytes}
        rows.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **place))
        start += tensor.nbytes
    flat = bucket.flat.view(torch.uint8)
    content = {"flattened_tensor": flat if flat.is_cuda else flat.clone(), "metadata": rows}
    return base64.b64encode(ForkingPickler.dumps(content) if flat.is_cuda else megatron_pickle.dumps(content)).decode()


class BroadcastGroup:
    """Rank 0 and every rank of every server, apart from the trainer's own process groups."""

    def __init__(self, config: Config, device: torch.device, members: list[Member], worker: Worker) -> None:
        self.members, self.device = members, device
        for member in members if device.type == "cuda" else ():
            require_same_nccl(member.name, member.nccl)
        # Shorter than the servers' own timeout, so that giving up here frees the healthy ones in time.
        self.seconds = config.sync.timeout_seconds / 2
        address, name = config.sync.address or _own_address(config.rollout.servers), f"weights-{secrets.token_hex(4)}"
        size, timeout = 1 + sum(member.tensor_size for member in members), timedelta(seconds=self.seconds)
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, 0), family=family)  # TCPStore alone takes every interface
        except OSError as error:
            raise InputError(f"sync.address: cannot listen on {address} ({error}); give one of rank 0's") from None
        port, on_gpu = listener.getsockname()[1], device.type == "cuda"
        store: dist.Store = dist.TCPStore(
            address, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        for prefix in (name, f"{name}/", f"{device.type}/"):  # as torch stacks them on the servers' side
            store = dist.PrefixStore(prefix, store)
        self.backend: Any = None

        def create() -> None:
            kind: Any = dist.ProcessGroupNCCL if on_gpu else dist.ProcessGroupGloo
            options = kind.Options() if on_gpu else kind._Options()
            options._timeout = 4 * timeout if on_gpu else timeout  # NCCL's own timeout would end the process
            if not on_gpu:
                options._devices = [kind.create_device(hostname=address)]
            self.backend = kind(store, 0, size, options)

        self._alongside(create, worker.call("weights", "join_group", address, port, name, "nccl" if on_gpu else "gloo"))

    def broadcast(self, flat: torch.Tensor, receivers: futures.Future[Any]) -> None:
        try:
            self._alongside(lambda: self.backend.broadcast(flat.view(torch.uint8), 0).wait(), receivers)
        except SyncInterrupted:
            self.close()  # frees the servers that still wait in it, and on CUDA this rank's own stream
            raise

    def close(self) -> None:
        if self.backend is not None:
            self.backend.abort()
        self.backend = None

    def _alongside(self, own_part: Callable[[], Any], receivers: futures.Future[Any]) -> None:
        def run() -> None:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            own_part()

        done, waiting = futures.wait([in_thread(run), receivers], self.seconds, futures.FIRST_EXCEPTION)
        for future in done:
            if error := future.exception():
                raise SyncInterrupted(str(error))
        if waiting:
            raise SyncInterrupted("a server stalled for half of sync.timeout_seconds; can it reach sync.address?")


def _own_address(servers: list[str]) -> str:
    if not servers:
        return LOOPBACK
    return own_address_towards(urlsplit(servers[0]).hostname or LOOPBACK)
