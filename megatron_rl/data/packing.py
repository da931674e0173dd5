"""Deals turns to replicas and to microbatches, balancing estimated FLOPs."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from megatron_rl.algorithms.batch import TrainTurn
from megatron_rl.models.architecture import Architecture

# Attention gathers a shared prefix's keys once for each sequence. Packing bounds them, in token budgets.
KEYS_PER_BUDGET = 8


LEAST_SHARING = 0.05  # below this share of tokens, gathering keys costs more than it saves


class Sequence(NamedTuple):
    turn: TrainTurn
    tokens: np.ndarray  # what the model reads: the last response token predicts nothing
    shared: int  # leading tokens that the previous sequence also has


@dataclass
class Bundle:
    """Turns that go to one place together."""

    turns: list[TrainTurn] = field(default_factory=list)
    tokens: int = 0
    keys: int = 0
    flops: float = 0.0

    def add(self, sequence: Sequence, model: Architecture) -> None:
        length, shared = len(sequence.tokens), sequence.shared if self.turns else 0
        self.turns.append(sequence.turn)
        self.tokens += length - shared
        self.keys += length
        self.flops += model.forward_flops(length - shared, (length**2 - shared**2) / 2, len(sequence.turn.response))

    def fits(self, tokens: int, keys: int, budget: float) -> bool:
        return not self.turns or (self.tokens + tokens <= budget and self.keys + keys <= budget * KEYS_PER_BUDGET)


def prefix_order(turns: Iterable[TrainTurn], share: bool) -> list[Sequence]:
    """Sorted, each sequence shares the most with its predecessor, so the order walks the prefix tree."""
    pairs = [(turn, np.concatenate([turn.prompt, turn.response[:-1]])) for turn in turns]
    if not share:
        return [Sequence(turn, tokens, 0) for turn, tokens in pairs]
    sequences, previous = [], np.empty(0, np.int32)
    for turn, tokens in sorted(pairs, key=lambda pair: pair[1].tobytes()):
        length = min(len(tokens), len(previous))
        differs = np.append(tokens[:length] != previous[:length], True)
        sequences.append(Sequence(turn, tokens, int(differs.argmax())))
        previous = tokens
    return sequences


def bundle(turns: Iterable[TrainTurn], model: Architecture, share: bool) -> Bundle:
    result = Bundle()
    for sequence in prefix_order(turns, share):
        result.add(sequence, model)
    return result


def deal_to_replicas(turns: list[TrainTurn], replicas: int, model: Architecture, share: bool) -> list[list[TrainTurn]]:
    """Balances each minibatch. Trajectories stay whole, and groups too where balance allows."""
    shares: list[list[TrainTurn]] = [[] for _ in range(replicas)]
    if replicas == 1:
        return [turns]
    for minibatch in _split_by(turns, "minibatch"):
        bundles = [bundle(group, model, share) for group in _split_by(minibatch, "group")]
        best = _balance(bundles, replicas)
        mean = sum(item.flops for item in bundles) / replicas
        for largest in (mean, mean / 2, mean / 4, mean / 8):
            if _slowest(best) <= 1.03 * mean:
                break
            bundles = [part for item in bundles for part in _halve_until(item, largest, model, share)]
            best = min(best, _balance(bundles, replicas), key=_slowest)
        for own, dealt in zip(shares, best):
            own += dealt.turns
    return shares


def pack(
    turns: list[TrainTurn], budget: int, model: Architecture, share: bool, least: int = 1, multiple: int = 1
) -> tuple[list[Bundle], bool]:
    """Microbatches within `budget` tokens, and whether sharing prefixes pays in them."""
    pieces = [piece for group in _split_by(turns, "group") for piece in _cut(group, budget, model, share)]
    tokens = sum(piece.tokens for piece in pieces)
    if share and tokens > (1 - LEAST_SHARING) * sum(piece.keys for piece in pieces):
        return pack(turns, budget, model, False, least, multiple)
    count = -(-max(-(-tokens // budget), least) // multiple) * multiple
    return [microbatch for microbatch in _balance(pieces, count, budget) if microbatch.turns], share


def _split_by(turns: list[TrainTurn], name: str) -> list[list[TrainTurn]]:
    def key(turn: TrainTurn) -> int:
        return getattr(turn, name)

    return [list(members) for _, members in groupby(sorted(turns, key=key), key)]


def _cut(group: list[TrainTurn], budget: int, model: Architecture, share: bool) -> list[Bundle]:
    pieces: list[Bundle] = []
    for sequence in prefix_order(group, share):
        length = len(sequence.tokens)
        if not sequence.shared or not pieces[-1].fits(length - sequence.shared, length, budget):
            pieces.append(Bundle())
        pieces[-1].add(sequence, model)
    return pieces


def _halve_until(whole: Bundle, flops: float, model: Architecture, share: bool) -> list[Bundle]:
    trajectories = _split_by(whole.turns, "trajectory")
    if whole.flops <= flops or len(trajectories) == 1:
        return [whole]
    halves = [bundle((turn for member in trajectories[i::2] for turn in member), model, share) for i in (0, 1)]
    return [part for half in halves for part in _halve_until(half, flops, model, share)]


def _balance(items: list[Bundle], count: int, budget: float = float("inf")) -> list[Bundle]:
    """Largest first, each into the least loaded bin, or into a new one if that is too full."""
    bins = [Bundle() for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for item in sorted(items, key=lambda item: -item.flops):
        if bins[loads[0][1]].fits(item.tokens, item.keys, budget):
            index = heapq.heappop(loads)[1]
        else:
            index = len(bins)
            bins.append(Bundle())
        target = bins[index]
        target.turns += item.turns
        target.tokens += item.tokens
        target.keys += item.keys
        target.flops += item.flops
        heapq.heappush(loads, (target.flops, index))
    return bins


def _slowest(bins: list[Bundle]) -> float:
    return max(item.flops for item in bins)
