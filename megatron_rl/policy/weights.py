"""Moves weights between their shards on the ranks and whole Hugging Face tensors on rank 0."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.models import mapping
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.buckets import in_buckets
from megatron_rl.models.mapping import Piece
from megatron_rl.models.weight_files import WeightFiles
from megatron_rl.models.weight_rules import Shape
from megatron_rl.runtime import watchdog
from megatron_rl.runtime.world import World

type PiecesByRank = dict[int, list[Piece]]


class Shard(NamedTuple):
    """This rank's part of a parameter or buffer, and the pieces of Hugging Face tensors in it."""

    values: Tensor
    pieces: list[Piece]


@dataclass
class Bucket:
    """Whole tensors of one dtype, laid end to end in `flat`. On every rank but 0, `flat` is empty."""

    shapes: dict[str, Shape]
    flat: Tensor
    is_last: bool

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def tensors(self) -> dict[str, Tensor]:
        parts = self.flat.split([math.prod(shape) for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts)}


class ShardedWeights:
    def __init__(self, world: World, model: Architecture, held: list[Shard], dtype: torch.dtype) -> None:
        self.world, self.held = world, held
        self.kept_pools: dict[int, list[Tensor]] = {}  # CUDA's allocator keeps freed memory by itself
        # The shape and dtype of each tensor that a sync or an export carries.
        self.outgoing = {
            name: torch.empty(shape, dtype=torch.float32 if weight.rule.float32 else dtype, device="meta")
            for weight in mapping.weights(model)
            for name, shape in weight.tensors.items()
        }
        self.shard_with = {piece: shard.values for shard in held for piece in shard.pieces}
        for name, second_name in mapping.outgoing_copies(model).items():
            self.outgoing[second_name] = self.outgoing[name]
            for piece in [piece for piece in self.shard_with if piece.tensor == name]:
                self.shard_with[piece._replace(tensor=second_name)] = self.shard_with[piece]
        self.followers = mapping.followers(model)
        self.senders = self._choose_senders()

    @torch.no_grad()
    def load(self, files: WeightFiles) -> None:
        for values, pieces in self.held:
            values.zero_()  # for the rows that pad the vocabulary
            for piece in pieces:
                files.read_into(values.detach().narrow(piece.dim, piece.offset, piece.length), piece)
            watchdog.progress()

    def gather(self, bucket_bytes: float, buffers: int = 1) -> Iterator[Bucket]:
        """Every rank must take the same buckets. A bucket's memory is reused `buffers` buckets later."""
        plan = list(in_buckets(self.outgoing.items(), bucket_bytes, self.followers))
        pool = [self._empty(0, torch.uint8)] * buffers
        if buffers > 1 and self.world.device.type == "cpu":  # fresh pages cost a sync more than its copying
            pool = self.kept_pools.setdefault(buffers, pool)
        for index, planned in enumerate(plan):
            watchdog.progress()
            dtype, senders = next(iter(planned.values())).dtype, self._pieces_by_sender(planned)
            shapes = {name: tuple(tensor.shape) for name, tensor in planned.items()}
            bucket = Bucket(shapes, self._empty(0, dtype), is_last=index == len(plan) - 1)
            if not self.world.is_leader:
                self._send(senders.get(self.world.rank, []), dtype)
            elif (whole := self._already_whole(senders)) is not None:
                bucket.flat = whole
            else:
                needed, slot = bucket.size * dtype.itemsize, index % buffers
                if not needed <= len(pool[slot]) <= max(needed, bucket_bytes):  # too small, or left by a huge tensor
                    pool[slot] = self._empty(needed, torch.uint8)
                bucket.flat = pool[slot][:needed].view(dtype)
                self._assemble(bucket, senders)
            yield bucket

    def _choose_senders(self) -> dict[str, list[tuple[int, Piece]]]:
        """For each tensor, its pieces, each with the lowest rank that holds it."""
        senders, seen = defaultdict(list), set()
        for rank, pieces in enumerate(self.world.all_gather(list(self.shard_with))):
            for piece in pieces:
                if (piece.tensor, piece.start) not in seen:
                    seen.add((piece.tensor, piece.start))
                    senders[piece.tensor].append((rank, piece))
        return senders

    def _pieces_by_sender(self, tensors: dict[str, Tensor]) -> PiecesByRank:
        by_rank = defaultdict(list)
        for name in tensors:
            for rank, piece in self.senders[name]:
                by_rank[rank].append(piece)
        return by_rank

    def _already_whole(self, senders: PiecesByRank) -> Tensor | None:
        """A bucket that is one unbroken piece on rank 0 needs no copy."""
        if list(senders) == [0] and len(senders[0]) == 1 and (values := self._values(senders[0][0])).is_contiguous():
            return values.view(-1)
        return None

    def _send(self, pieces: list[Piece], dtype: torch.dtype) -> None:
        if sources := [self._values(piece) for piece in pieces]:
            sizes = [source.numel() for source in sources]
            message = self._empty(sum(sizes), dtype)
            for source, part in zip(sources, message.split(sizes)):
                part.view_as(source).copy_(source)
            dist.send(message, 0)

    def _assemble(self, bucket: Bucket, senders: PiecesByRank) -> None:
        tensors = bucket.tensors()
        for rank, pieces in senders.items():
            targets = [tensors[piece.tensor].narrow(piece.dim, piece.start, piece.length) for piece in pieces]
            if rank == 0:
                sources = [self._values(piece) for piece in pieces]
            else:
                sizes = [target.numel() for target in targets]
                dist.recv(message := self._empty(sum(sizes), bucket.flat.dtype), rank)
                sources = list(message.split(sizes))
            for target, source in zip(targets, sources):
                target.copy_(source.view_as(target))

    def _values(self, piece: Piece) -> Tensor:
        return self.shard_with[piece].detach().narrow(piece.dim, piece.offset, piece.length)

    def _empty(self, elements: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(elements, dtype=dtype, device=self.world.device)
