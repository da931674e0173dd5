"""Decides which trainer rank sends each server rank its parts of the weights, and in which round.

It needs no process group, and every rank that makes it gets the same plan. What a server rank keeps comes from that
server's own loader. Each round has an equal share of what every stage holds, so that all ranks send at once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from megatron_rl.models.mapping import Piece
from megatron_rl.policy.weights.plan import WeightPlanner
from megatron_rl.runtime.rounding import divide_up

ALIGNMENT = 16  # of each part in a message, in bytes
LEAST_BUCKET_BYTES = 4096
GOLDEN_RATIO = (1 + 5**0.5) / 2

type Box = tuple[int, int, int, int]  # first row, end row, first column, end column. Later dimensions count as columns
type Reads = dict[str, list[Box]]  # all that one server rank keeps


class Part(NamedTuple):
    """A box of a tensor that lies within one piece."""

    piece: Piece
    box: Box
    nbytes: int  # with its padding
    holders: tuple[int, ...]
    draw: float  # from 0 to 1, which spreads tensors over the ranks that hold the same


class Step(NamedTuple):
    """A round's parts of tensors that are loaded together."""

    parts: list[Part]
    complete: list[str]  # all of those tensors, if these are their last parts


class Receiver(NamedTuple):
    """One rank of a server."""

    server: int
    reads: Reads  # the same object for ranks that keep the same
    beside: int | None = None  # the trainer's rank on its GPU


type Bundle = tuple[list[str], list[Part]]


class ShardPlan:
    def __init__(self, planner: WeightPlanner, receivers: list[Receiver], bucket_bytes: float) -> None:
        """A round brings a receiver about `bucket_bytes` at most, and takes as much from the average sender."""
        self.planner = planner
        self.receivers = receivers
        self.servers = 1 + max(receiver.server for receiver in receivers)
        self.senders = len(planner.stage_of)
        bucket_bytes = max(bucket_bytes, LEAST_BUCKET_BYTES)
        self.most_part_bytes = bucket_bytes / 16 * min(self.senders / len(receivers), 1)
        layouts = {id(receiver.reads): receiver.reads for receiver in receivers}
        bundles = {key: list(self._bundles(reads)) for key, reads in layouts.items()}
        sizes = {key: sum(part.nbytes for _, parts in each for part in parts) for key, each in bundles.items()}
        self.received_bytes = [sizes[id(receiver.reads)] for receiver in receivers]
        most = max(*self.received_bytes, sum(self.received_bytes) / self.senders)
        self.rounds = max(math.ceil(most / bucket_bytes), 1)
        self.schedules = {key: self._in_rounds(each) for key, each in bundles.items()}

    def outgoing(self, rank: int) -> list[dict[int, list[Part]]]:
        """For each round, what this rank sends to each receiver, in order."""
        rounds: list[dict[int, list[Part]]] = [defaultdict(list) for _ in range(self.rounds)]
        for number, receiver in enumerate(self.receivers):
            for messages, steps in zip(rounds, self.schedules[id(receiver.reads)]):
                for part in (part for step in steps for part in step.parts):
                    if self._sender(receiver, part) == rank:
                        messages[number].append(part)
        return rounds

    def incoming(self, number: int) -> list[list[tuple[int, int]]]:
        """For each round, the ranks that send to this receiver, in order, with their bytes."""
        receiver = self.receivers[number]
        rounds = []
        for steps in self.schedules[id(receiver.reads)]:
            sizes: Counter[int] = Counter()
            for part in (part for step in steps for part in step.parts):
                sizes[self._sender(receiver, part)] += part.nbytes
            rounds.append(sorted(sizes.items()))
        return rounds

    def manifest(self, number: int) -> dict[str, Any]:
        """What the loader in that receiver needs. A round's buffer has the senders' messages end to end."""
        receiver = self.receivers[number]
        rounds = []
        for steps, senders in zip(self.schedules[id(receiver.reads)], self.incoming(number)):
            offsets = dict(zip((sender for sender, _ in senders), accumulate((size for _, size in senders), initial=0)))
            placed = []
            for step in steps:
                parts = []
                for part in step.parts:
                    sender = self._sender(receiver, part)
                    parts.append((part.piece.tensor, part.box, offsets[sender]))
                    offsets[sender] += part.nbytes
                placed.append((parts, step.complete))
            rounds.append({"senders": senders, "steps": placed})
        tensors = {name: self.planner.described(name) for name in receiver.reads}
        return {"tensors": tensors, "rounds": rounds, "is_handed_over": receiver.beside is not None}

    def _sender(self, receiver: Receiver, part: Part) -> int:
        """Replicas get equal shares, and a server draws on as few of them as that allows."""
        if receiver.beside is not None and receiver.beside in part.holders:
            return receiver.beside
        return part.holders[int((receiver.server + part.draw) / self.servers * len(part.holders))]

    def _bundles(self, reads: Reads) -> Iterator[Bundle]:
        for number, together in enumerate(self.planner.loaded_together):
            if names := [name for name in together if name in reads]:
                draw = number * GOLDEN_RATIO % 1
                yield names, [part for name in names for box in reads[name] for part in self._parts(name, box, draw)]

    def _parts(self, name: str, box: Box, draw: float) -> Iterator[Part]:
        itemsize = self.planner.tensors[name].itemsize
        for piece, holders in self.planner.holders[name].items():
            bounds = list(box)
            low = 2 * piece.dim
            bounds[low] = max(box[low], piece.start)
            bounds[low + 1] = min(box[low + 1], piece.start + piece.length)
            row, end_row, column, end_column = bounds
            row_bytes = (end_column - column) * itemsize
            if row_bytes <= 0:
                continue
            most_rows = max(int(self.most_part_bytes / row_bytes), 1)
            for first in range(row, end_row, most_rows):
                end = min(first + most_rows, end_row)
                nbytes = ALIGNMENT * divide_up((end - first) * row_bytes, ALIGNMENT)
                yield Part(piece, (first, end, column, end_column), nbytes, holders, draw)

    def _in_rounds(self, bundles: list[Bundle]) -> list[list[Step]]:
        """The tensors of each set of holders are spread evenly over all the rounds."""
        by_holders = defaultdict(list)
        for bundle in bundles:
            by_holders[bundle[1][0].holders].append(bundle)
        rounds: list[list[Step]] = [[] for _ in range(self.rounds)]
        for stream in by_holders.values():
            total = sum(part.nbytes for _, parts in stream for part in parts)
            passed = 0
            for names, parts in stream:
                by_round = defaultdict(list)
                for part in parts:
                    by_round[int((passed + part.nbytes / 2) / total * self.rounds)].append(part)
                    passed += part.nbytes
                last = max(by_round)
                for number, of_a_round in by_round.items():
                    rounds[number].append(Step(of_a_round, names if number == last else []))
        return rounds
