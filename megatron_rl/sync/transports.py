"""The three ways in which weights reach the servers: by broadcast, by shared memory and through a folder."""

import base64
import dataclasses
import functools
import shutil
from concurrent import futures
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from megatron_rl.checkpoints.export import export_model
from megatron_rl.config.schema import Config
from megatron_rl.policy.weights import Bucket
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.world import in_thread
from megatron_rl.servers.cuda_libraries import nccl_version
from megatron_rl.servers.weight_receiver import Member, WeightReceiver
from megatron_rl.sync.broadcast_group import BroadcastGroup
from megatron_rl_patches import megatron_pickle

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


class Transport:
    """Every rank calls every method. A failure is raised on all of them."""

    needs_update_session = True  # whether SGLang must be told when the buckets begin and end

    def __init__(self, model: "Model", config: Config, receiver: LeadersWorker[WeightReceiver]) -> None:
        self.model, self.world, self.config, self.receiver = model, model.world, config, receiver
        self.on_gpu = model.world.device.type == "cuda"
        self.bucket_bytes = config.sync.bucket_bytes(self.on_gpu)
        self.folder = Path(config.run.dir).resolve() / "weights-in-transit"

    def send(self, members: list[Member], version: int) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Readies the transport for another attempt after a failure."""

    def close(self) -> None:
        if self.world.is_leader:  # whatever the method is now, an earlier launch may have left the folder
            shutil.rmtree(self.folder, ignore_errors=True)

    def advice(self, members: list[Member]) -> str:
        """What to add to the message when every attempt has failed."""
        return ""


def choose_transport(
    model: "Model", config: Config, receiver: LeadersWorker[WeightReceiver], colocated: bool
) -> Transport:
    if config.sync.method == "folder":
        return Folder(model, config, receiver)
    return SharedMemory(model, config, receiver) if colocated else Broadcast(model, config, receiver)


class Broadcast(Transport):
    """Rank 0 broadcasts each bucket to every server rank while the next one is gathered."""

    group: BroadcastGroup | None = None

    def send(self, members: list[Member], version: int) -> None:
        self.world.ask_leader(lambda: self._connect(members))
        travelling: futures.Future[None] | None = None
        for bucket in self.model.buckets(self.bucket_bytes, buffers=2):
            # `exception()` waits for the bucket before. After a failure rank 0 sends nothing more, but still takes
            # every bucket, since the other ranks would otherwise hang.
            if self.world.is_leader and not (travelling and travelling.exception()):
                travelling = in_thread(functools.partial(self._broadcast, bucket, version))
        self.world.ask_leader(lambda: travelling and travelling.result())

    def reset(self) -> None:
        if self.group:
            self.group.close()
        self.group = None

    def advice(self, members: list[Member]) -> str:
        if not self.on_gpu or all(member.nccl for member in members):  # known versions were compared beforehand
            return ""
        return f". Servers must have the trainer's NCCL version, {nccl_version()}; sync.method=folder needs no NCCL"

    def _connect(self, members: list[Member]) -> None:
        def invite(address: str, port: int, name: str, backend: str) -> futures.Future[None]:
            return self.receiver.call(WeightReceiver.join_group, address, port, name, backend)

        if self.group is None or self.group.members != members:
            self.group = BroadcastGroup(self.config, self.world.device, members, invite)

    def _broadcast(self, bucket: Bucket, version: int) -> None:
        assert self.group
        dtype, completes = str(bucket.flat.dtype).removeprefix("torch."), version if bucket.is_last else None
        receiving = self.receiver.call(WeightReceiver.load_broadcast, bucket.shapes, dtype, completes)
        self.group.broadcast(bucket.flat, receiving)


class SharedMemory(Transport):
    """For colocated servers. NCCL cannot join two ranks on one card, so each server rank maps a copy on its own."""

    def send(self, members: list[Member], version: int) -> None:
        for bucket in self.model.buckets(self.bucket_bytes):
            if self.on_gpu:
                bucket = self._copy_on_every_gpu(bucket)
                payloads = self._handles(bucket, members)
            else:
                payloads = [[_payload(bucket)] * member.tensor_size for member in members if self.world.is_leader]
            # All ranks wait here, so the memory stays as it is until the servers have read it.
            self.receiver.ask(WeightReceiver.load_tensors, payloads, version if bucket.is_last else None)

    def _copy_on_every_gpu(self, bucket: Bucket) -> Bucket:
        flat = bucket.flat.clone() if self.world.is_leader else bucket.flat.new_empty(bucket.size)
        dist.broadcast(flat, 0)
        torch.cuda.synchronize()
        return dataclasses.replace(bucket, flat=flat)

    def _handles(self, bucket: Bucket, members: list[Member]) -> list[list[str]]:
        """For each rank of each server, a handle of the copy on its GPU. On one node, rank r has GPU r."""
        devices = [member.devices or range(0) for member in members]
        is_read = any(self.world.rank in own for own in devices)  # a handle that nobody opens keeps its memory for ever
        by_device = self.world.all_gather(_payload(bucket) if is_read else "")
        return [[by_device[device] for device in own] for own in devices]


class Folder(Transport):
    """The servers load a Hugging Face folder from the file system that they share with the trainer."""

    needs_update_session = False

    def send(self, members: list[Member], version: int) -> None:
        export_model(self.model, self.folder, plain=True)
        self.receiver.ask(WeightReceiver.load_folder, str(self.folder), version)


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
