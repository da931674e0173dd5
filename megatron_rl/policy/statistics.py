"""The objective's statistics, summed over microbatches and ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.algorithms.objective import MAXIMA, SUMS, summarise
from megatron_rl.runtime.world import World


class Statistics:
    """Accumulates on the device, so that microbatches cause no host sync."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.sums = torch.zeros(len(SUMS), dtype=torch.float64, device=world.device)
        self.maxima = torch.full((len(MAXIMA),), -torch.inf, dtype=torch.float64, device=world.device)

    def add(self, sums: Tensor, maxima: Tensor) -> None:
        self.sums += sums
        self.maxima = torch.maximum(self.maxima, maxima)

    def metrics(self) -> dict[str, float]:
        return summarise(self.world.reduce(self.sums), self.world.reduce(self.maxima, dist.ReduceOp.MAX))
