"""One form for flat packing, shared prefixes and context slices: positions, segments, rows and targets."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from megatron_rl.algorithms.batch import TrainTurn
from megatron_rl.data.packing import prefix_order

_NONE = np.empty(0, np.int64)


@dataclass
class Microbatch:
    """What one context-parallel rank holds. The first five fields are the model's, the rest the head's."""

    tokens: np.ndarray
    positions: np.ndarray
    query_lengths: list[int]
    key_lengths: list[int]
    key_index: np.ndarray | None  # into the tokens of all context ranks, concatenated; see kernels/attention.py
    turns: list[TrainTurn]
    rows: np.ndarray  # the token whose hidden state predicts each target; siblings share their prompt's last
    targets: np.ndarray
    held: np.ndarray  # where each target stands in the turns' concatenated responses

    @property
    def turn_bounds(self) -> list[int]:
        return [0, *accumulate(len(turn.response) for turn in self.turns)]


def build_microbatch(
    turns: list[TrainTurn], share: bool, multiple: int = 1, context_size: int = 1, context_rank: int = 0
) -> Microbatch:
    """Every rank gets the same number of tokens, a positive multiple of `multiple`, even with no turns."""
    sequences = prefix_order(turns, share)
    paths: list[np.ndarray] = []  # for each sequence, the tree nodes from the root to its end
    runs: list[list[tuple[int, int, int]]] = [[] for _ in range(context_size)]  # (sequence, start, end) by rank
    nodes = 0
    for index, (_, tokens, shared) in enumerate(sequences):
        fresh = len(tokens) - shared
        paths.append(np.concatenate([paths[-1][:shared] if shared else _NONE, np.arange(nodes, nodes + fresh)]))
        nodes += fresh
        for rank, start, end in _zigzag(shared, len(tokens), context_size):
            runs[(rank + index) % context_size].append((index, start, end))  # rotating spreads the remainders

    longest = max(sum(end - start for _, start, end in own) for own in runs)
    length = max(-(-longest // multiple), 1) * multiple
    slot = np.empty(nodes, np.int64)  # of each node, among the tokens of all ranks
    for rank, own in enumerate(runs):
        own_nodes = _join([paths[index][start:end] for index, start, end in own])
        slot[own_nodes] = rank * length + np.arange(len(own_nodes))

    own, first = runs[context_rank], context_rank * length
    used = sum(end - start for _, start, end in own)
    padding, padding_segment = np.arange(length - used), [length - used] * (length > used)
    key_index = None
    if context_size > 1 or any(sequence.shared for sequence in sequences):
        key_index = _join([*(slot[paths[index][:end]] for index, _, end in own), first + used + padding])
    rows = slot[_join([path[len(s.turn.prompt) - 1 :] for path, s in zip(paths, sequences)])] - first
    held = np.flatnonzero((rows >= 0) & (rows < length))
    return Microbatch(
        tokens=_join([*(sequences[index].tokens[start:end] for index, start, end in own), 0 * padding]),
        positions=_join([*(np.arange(start, end) for _, start, end in own), padding]),
        query_lengths=[end - start for _, start, end in own] + padding_segment,
        key_lengths=[end for _, _, end in own] + padding_segment,
        key_index=key_index,
        turns=[sequence.turn for sequence in sequences],
        rows=rows[held],
        targets=_join([sequence.turn.response for sequence in sequences])[held],
        held=held,
    )


def _zigzag(start: int, end: int, ranks: int) -> list[tuple[int, int, int]]:
    """Rank r takes slices r and 2 × ranks − 1 − r, which evens out causal attention's work."""
    owners = [*range(ranks), *reversed(range(ranks))] if ranks > 1 else [0]
    edges = [start + (end - start) * i // len(owners) for i in range(len(owners) + 1)]
    return [(rank, low, high) for rank, low, high in zip(owners, edges, edges[1:]) if high > low]


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([_NONE, *arrays])
