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
        self.route_counts = torch.zeros(2, dtype=torch.float64, device=world.device)  # changed routes, and all

    def add(self, sums: Tensor, maxima: Tensor) -> None:
        self.sums += sums
        self.maxima = torch.maximum(self.maxima, maxima)

    def add_route_counts(self, counts: Tensor) -> None:
        self.route_counts += counts

    def metrics(self) -> dict[str, float]:
        sums, route_counts = self.world.reduce(torch.cat([self.sums, self.route_counts])).split([len(SUMS), 2])
        metrics = summarise(sums, self.world.reduce(self.maxima, dist.ReduceOp.MAX))
        changed, routes = route_counts.tolist()
        if routes:
            metrics["train/changed_route_fraction"] = changed / routes
        return metrics
