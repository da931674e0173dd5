"""Moves weights between their shards on the ranks and whole Hugging Face tensors on rank 0."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.models.architecture import Architecture
from megatron_rl.models.mapping import Piece, outgoing_copies, tensor_shapes
from megatron_rl.models.weight_files import WeightFiles
from megatron_rl.runtime import watchdog
from megatron_rl.runtime.world import World


@dataclass
class Bucket:
    """Whole tensors, laid end to end in `flat`. Only rank 0 has their values."""

    shapes: dict[str, tuple[int, ...]]
    flat: Tensor

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def tensors(self) -> dict[str, Tensor]:
        parts = self.flat.split([math.prod(shape) for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts)}


def plan_buckets(shapes: dict[str, tuple[int, ...]], elements: float) -> list[dict[str, tuple[int, ...]]]:
    buckets: list[dict[str, tuple[int, ...]]] = []
    room = 0.0
    for name, shape in shapes.items():
        if math.prod(shape) > room:
            buckets.append({})
            room = elements
        buckets[-1][name] = shape
        room -= math.prod(shape)
    return buckets


class ShardedWeights:
    def __init__(self, world: World, model: Architecture, held: list[tuple[Tensor, list[Piece]]]) -> None:
        self.world, self.held, self.shapes = world, held, tensor_shapes(model)
        self.dtype = held[0][0].dtype
        self.kept_pools: dict[int, list[Tensor]] = {}  # CUDA's allocator keeps freed memory by itself
        self.parameter_of = {piece: parameter for parameter, pieces in held for piece in pieces}
        for name, copy in outgoing_copies(model).items():
            self.shapes[copy] = self.shapes[name]
            originals = [piece for piece in self.parameter_of if piece.tensor == name]
            self.parameter_of |= {piece._replace(tensor=copy): self.parameter_of[piece] for piece in originals}
        owners: dict[tuple[str, int], tuple[int, Piece]] = {}
        for rank, pieces in enumerate(world.all_gather(list(self.parameter_of))):
            for piece in pieces:
                owners.setdefault((piece.tensor, piece.start), (rank, piece))
        self.owners: dict[str, list[tuple[int, Piece]]] = defaultdict(list)
        for rank, piece in owners.values():
            self.owners[piece.tensor].append((rank, piece))

    @torch.no_grad()
    def load(self, files: WeightFiles) -> None:
        for parameter, pieces in self.held:
            parameter.zero_()  # vocabulary padding
            for piece in pieces:
                files.read_into(self._local(piece, parameter), piece)
            watchdog.progress()

    def gather(self, bucket_bytes: float, buffers: int = 1) -> Iterator[Bucket]:
        """Every rank must run this to its end. A bucket's memory is reused `buffers` buckets later."""
        limit = max(int(bucket_bytes) // self.dtype.itemsize, 1)
        pool = [self._empty(0)] * buffers
        if buffers > 1 and self.world.device.type == "cpu":  # fresh pages cost a sync more than its copying
            pool = self.kept_pools.setdefault(buffers, pool)
        for index, shapes in enumerate(plan_buckets(self.shapes, limit)):
            senders: dict[int, list[Piece]] = defaultdict(list)
            for rank, piece in (owner for name in shapes for owner in self.owners[name]):
                senders[rank].append(piece)
            watchdog.progress()
            if not self.world.is_leader:
                if pieces := senders[self.world.rank]:
                    self._send(pieces)
                yield Bucket(shapes, pool[0])
                continue
            size = sum(map(math.prod, shapes.values()))
            if list(senders) == [0] and len(senders[0]) == 1 and self._local(senders[0][0]).is_contiguous():
                yield Bucket(shapes, self._local(senders[0][0]).view(-1))  # already in its final form
                continue
            if not size <= len(pool[index % buffers]) <= max(size, limit):
                pool[index % buffers] = self._empty(size)
            bucket = Bucket(shapes, pool[index % buffers][:size])
            self._assemble(bucket.tensors(), senders)
            yield bucket

    def _send(self, pieces: list[Piece]) -> None:
        sources = [self._local(piece) for piece in pieces]
        message = self._empty(sum(source.numel() for source in sources))
        for source, part in zip(sources, message.split([source.numel() for source in sources])):
            part.view_as(source).copy_(source)
        dist.send(message, 0)

    def _assemble(self, tensors: dict[str, Tensor], senders: dict[int, list[Piece]]) -> None:
        for rank, pieces in senders.items():
            targets = [tensors[piece.tensor].narrow(piece.dim, piece.start, piece.length) for piece in pieces]
            if rank == 0:
                sources = [self._local(piece) for piece in pieces]
            else:
                dist.recv(message := self._empty(sum(target.numel() for target in targets)), rank)
                sources = list(message.split([target.numel() for target in targets]))
            for target, source in zip(targets, sources):
                target.copy_(source.view_as(target))

    def _local(self, piece: Piece, parameter: Tensor | None = None) -> Tensor:
        parameter = self.parameter_of[piece] if parameter is None else parameter
        return parameter.detach().narrow(piece.dim, piece.offset, piece.length)

    def _empty(self, elements: int) -> Tensor:
        return torch.empty(elements, dtype=self.dtype, device=self.world.device)
