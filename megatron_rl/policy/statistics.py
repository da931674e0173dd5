"""The objective's statistics, summed over microbatches and ranks."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.algorithms.objective import MAXIMA, SUMS, Objective
from megatron_rl.runtime.world import World


class Statistics:
    """Accumulates on the device, so that microbatches cause no host sync."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.sums = torch.zeros(len(SUMS), dtype=torch.float64, device=world.device)
        self.maxima = torch.full((len(MAXIMA),), -torch.inf, dtype=torch.float64, device=world.device)
        self.route_counts = torch.zeros(2, dtype=torch.float64, device=world.device)  # changed routes, and all
        self.of_the_loss: dict[str, Tensor] = {}
        self.before_any_update = True  # so that a pass's own logprobs are those of the step's starting weights

    def add(self, sums: Tensor, maxima: Tensor) -> None:
        self.sums += sums
        self.maxima = torch.maximum(self.maxima, maxima)

    def metrics(self, objective: Objective) -> dict[str, float]:
        sums, route_counts = self.world.reduce(torch.cat([self.sums, self.route_counts])).split([len(SUMS), 2])
        of_the_loss: dict[str, float] = defaultdict(float)
        if self.world.any(bool(self.of_the_loss)):  # only the ranks that ran the head know the names
            for of_a_rank in self.world.all_gather({name: total.item() for name, total in self.of_the_loss.items()}):
                for name, total in of_a_rank.items():
                    of_the_loss[name] += total
        metrics = objective.summarise(sums, self.world.reduce(self.maxima, dist.ReduceOp.MAX), of_the_loss)
        changed, routes = route_counts.tolist()
        if routes:
            metrics["train/changed_route_fraction"] = changed / routes
        return metrics
