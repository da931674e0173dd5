"""Orders sequences so that each can take its first tokens from the one before it."""

from collections.abc import Iterable
from typing import NamedTuple

from megatron_rl.data.sequence import Sequence
from megatron_rl.data.trajectory import common_prefix_length


class Branch(NamedTuple):
    sequence: Sequence
    length: int  # of the sequence's inputs
    shared: int  # how many of those the sequence before it begins with too

    @property
    def unshared(self) -> int:
        return self.length - self.shared


def prefix_order(sequences: Iterable[Sequence], share: bool) -> list[Branch]:
    """Once they are sorted, no earlier sequence has more in common with a sequence than the one just before it."""
    if not share:
        return [Branch(sequence, len(sequence.inputs), shared=0) for sequence in sequences]
    branches: list[Branch] = []
    for sequence in sorted(sequences, key=lambda sequence: sequence.inputs.tobytes()):
        shared = common_prefix_length(branches[-1].sequence.inputs, sequence.inputs) if branches else 0
        branches.append(Branch(sequence, len(sequence.inputs), shared))
    return branches
