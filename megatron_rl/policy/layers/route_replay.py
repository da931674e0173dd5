"""Makes each router take the experts that the sampler chose, weighted by the router's own scores for them.

The routes travel with their microbatch through the layers' arguments. Megatron's own `RouterReplay` keeps a queue
instead, which gives wrong gradients when recompute, a pipeline or a forward-only pass changes the order of the calls.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.data.columns.routes import ROUTES
from megatron_rl.data.microbatch import Microbatch
from megatron_rl.kernels.transfers import on_device
from megatron_rl.models.architecture import Architecture
from megatron_rl.policy.process_groups import ProcessGroups

type Counts = dict[int, Tensor]  # by expert layer: the targets whose route was changed, and all targets


@dataclass
class Routes:
    """One microbatch's routes, for the tokens that this rank's routers see."""

    experts: Tensor  # [tokens, expert layers, experts per token], in rising order
    targets_by_row: Tensor  # how many targets each token predicts: 0 in a prompt, several at the end of a shared one
    counts: Counts
    traffic: np.ndarray | None  # the rows that expert ranks send: [expert layers, from, to]

    def in_place_of(self, own_experts: Tensor, expert_layer: int) -> Tensor:
        """The sampler's choice. Also counts where the router's own differs."""
        experts = self.experts[:, expert_layer].long()
        changed = (own_experts.sort(dim=1).values != experts).any(dim=1)
        self.counts[expert_layer] = torch.stack([(self.targets_by_row * changed).sum(), self.targets_by_row.sum()])
        return experts


class RouteReplay:
    """A microbatch without routes is routed by the model itself."""

    def __init__(self, model: Architecture, groups: ProcessGroups) -> None:
        self.model = model
        self.groups = groups
        self.device = groups.world.device
        self.counts: list[Counts] = []  # of the microbatches of the latest pass
        self.traffic: dict[Microbatch, np.ndarray] = {}

    def begin_pass(self, microbatches: list[Microbatch]) -> None:
        """Collective. Routes that are known beforehand spare the layers their wait for the experts' row counts."""
        self.counts = []
        self.traffic = {}
        group = self.groups.expert
        kind = self.model.experts
        if not kind or group.size() == 1:
            return
        replays = [ROUTES in microbatch.input_columns for microbatch in microbatches]
        if not self.groups.world.any(any(replays)):
            return
        # A microbatch of padding alone has no routes, so its rank's count of -1 leaves that place in the pass unknown.
        sent = torch.full((len(microbatches), len(self.model.expert_layers), group.size()), -1, device=self.device)
        for place in np.flatnonzero(replays):
            holders = self._own_experts(microbatches[place]).int() // (kind.count // group.size())
            sent[place] = torch.stack([(holders == rank).sum((0, 2)) for rank in range(group.size())], 1)
        everyones = sent.new_empty(group.size(), *sent.shape)
        dist.all_gather_into_tensor(everyones.flatten(0, 1), sent, group=group)
        by_microbatch = zip(microbatches, everyones.permute(1, 2, 0, 3).cpu().numpy())
        self.traffic = {microbatch: traffic for microbatch, traffic in by_microbatch if traffic.min() >= 0}

    def routes_of(self, microbatch: Microbatch) -> Routes | None:
        if ROUTES not in microbatch.input_columns:
            return None
        targets_by_row = np.bincount(microbatch.rows, minlength=len(microbatch.tokens))
        self.counts.append({})
        own_targets = on_device(self._own_slice(targets_by_row), self.device)
        return Routes(self._own_experts(microbatch), own_targets, self.counts[-1], self.traffic.get(microbatch))

    def _own_experts(self, microbatch: Microbatch) -> Tensor:
        routes = microbatch.input_columns[ROUTES]
        padding = np.empty((len(microbatch.tokens) - len(routes), *routes.shape[1:]), routes.dtype)
        padding[:] = np.arange(routes.shape[2])  # any experts will do, as long as they differ
        return on_device(self._own_slice(np.concatenate([routes, padding])), self.device)

    def _own_slice(self, by_token: np.ndarray) -> np.ndarray:
        """Each tensor rank routes a slice of the tokens."""
        return np.split(by_token, self.groups.tensor.size())[self.groups.tensor.rank()]

    def counts_of_the_pass(self) -> Tensor | None:
        """Summed over this rank's layers and microbatches."""
        pairs = [pair for by_layer in self.counts for pair in by_layer.values()]
        return torch.stack(pairs).sum(0) if pairs else None
