"""Makes each router take the experts that the sampler chose, weighted by the router's own scores for them.

The routes travel with their microbatch through the layers' arguments. Megatron's own `RouterReplay` keeps a queue
instead, which gives wrong gradients when recompute, a pipeline or a forward-only pass changes the order of the calls.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from megatron_rl.data.microbatch import Microbatch
from megatron_rl.data.routes import ROUTES
from megatron_rl.kernels.upload import on_device

if TYPE_CHECKING:
    from megatron_rl.policy.groups import ProcessGroups

type Counts = dict[int, Tensor]  # by expert layer: the targets whose route was changed, and all targets


@dataclass
class Routes:
    """One microbatch's routes, for the tokens that this rank's routers see."""

    experts: Tensor  # [tokens, expert layers, experts per token], in rising order
    targets_by_row: Tensor  # how many targets each token predicts: 0 in a prompt, several at the end of a shared one
    counts: Counts

    def in_place_of(self, own_experts: Tensor, expert_layer: int) -> Tensor:
        """The sampler's choice. Also counts where the router's own differs."""
        experts = self.experts[:, expert_layer].long()
        changed = (own_experts.sort(dim=1).values != experts).any(dim=1)
        self.counts[expert_layer] = torch.stack([(self.targets_by_row * changed).sum(), self.targets_by_row.sum()])
        return experts


class RouteReplay:
    """A microbatch without routes is routed by the model itself."""

    def __init__(self, groups: "ProcessGroups") -> None:
        self.groups, self.device = groups, groups.world.device
        self.counts: list[Counts] = []  # of the microbatches of the latest pass

    def begin_pass(self) -> None:
        self.counts = []

    def routes_of(self, microbatch: Microbatch) -> Routes | None:
        if (routes := microbatch.input_columns.get(ROUTES)) is None:
            return None
        tokens, (_, layers, per_token) = len(microbatch.tokens), routes.shape
        padding = np.empty((tokens - len(routes), layers, per_token), routes.dtype)
        padding[:] = np.arange(per_token)  # any experts will do, as long as they differ
        targets_by_row = np.bincount(microbatch.rows, minlength=tokens)
        share = tokens // self.groups.tensor.size()  # each tensor rank routes a slice of the tokens
        own = slice(share * self.groups.tensor.rank(), share * (self.groups.tensor.rank() + 1))
        self.counts.append({})
        experts = on_device(np.concatenate([routes, padding])[own], self.device)
        return Routes(experts, on_device(targets_by_row[own], self.device), self.counts[-1])

    def counts_of_the_pass(self) -> Tensor | None:
        """Summed over this rank's layers and microbatches."""
        pairs = [pair for by_layer in self.counts for pair in by_layer.values()]
        return torch.stack(pairs).sum(0) if pairs else None
