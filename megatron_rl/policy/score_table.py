"""Collects what the head gives for the targets of a pass, and brings it to every rank of the replica."""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.data.microbatch import Microbatch
from megatron_rl.data.sequence import Sequence
from megatron_rl.kernels.transfers import on_device

if TYPE_CHECKING:
    from megatron_rl.policy.process_groups import ProcessGroups


class ScoreTable:
    def __init__(self, groups: "ProcessGroups", shape: tuple[int, ...] = ()) -> None:
        """`shape` is that of one target's scores."""
        self.groups = groups
        self.shape = shape
        self.filled: dict[Microbatch, Tensor] = {}

    def fill(self, microbatch: Microbatch, scores: Tensor) -> None:
        self.filled[microbatch] = scores

    def by_sequence(self, microbatches: list[Microbatch], sequences: list[Sequence]) -> list[np.ndarray]:
        """Collective."""
        sizes = [microbatch.turn_bounds[-1] for microbatch in microbatches]
        values = torch.zeros(sum(sizes), *self.shape, device=self.groups.world.device)
        for microbatch, part in zip(microbatches, values.split(sizes)):
            if microbatch in self.filled:
                part[on_device(microbatch.held, values.device)] = self.filled[microbatch]
        for group in (self.groups.context, self.groups.pipeline):  # one rank of each has filled in a value
            if group.size() > 1:
                dist.all_reduce(values, group=group)
        packed = [sequence for microbatch in microbatches for sequence in microbatch.sequences]
        parts = dict(zip(packed, values.cpu().split([sequence.target_count for sequence in packed])))
        return [parts[sequence].numpy() for sequence in sequences]
