"""Makes each router take the experts that the sampler chose, weighted by the router's own scores for them.

The routes travel with their microbatch through the layers' arguments. Megatron's own `RouterReplay` keeps a queue
instead, which gives wrong gradients when recompute, a pipeline or a forward-only pass changes the order of the calls.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.data.microbatch import Microbatch
from megatron_rl.data.routes import ROUTES
from megatron_rl.kernels.routing import best_experts
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.mlp_kinds import Experts
from megatron_rl.policy.head import on_device

if TYPE_CHECKING:
    from megatron_rl.policy.groups import ProcessGroups

type Counts = dict[int, Tensor]  # by expert layer: the targets whose route was changed, and all targets


@dataclass
class Routes:
    """One microbatch's routes, for the tokens that this rank's routers see."""

    experts: Tensor  # [tokens, expert layers, experts per token], in rising order
    targets_by_row: Tensor  # how many targets each token predicts: 0 in a prompt, several at the end of a shared one
    counts: Counts


class RouteReplay:
    """A microbatch without routes is routed by the model itself."""

    def __init__(self, chunks: list[Any], model: Architecture, groups: "ProcessGroups") -> None:
        self.groups, self.device = groups, groups.world.device
        self.counts: list[Counts] = []  # of the microbatches of the latest pass
        for layer in (layer for chunk in chunks for layer in chunk.module.decoder.layers):
            if model.experts and (number := layer.layer_number - 1) in model.expert_layers:
                choice = _ExpertChoice(model.experts, model.expert_layers.index(number))
                layer.mlp.router.router_replay = choice
                layer.register_forward_pre_hook(choice.take_routes, with_kwargs=True)

    def begin_pass(self) -> None:
        self.counts = []

    def routes_of(self, microbatch: Microbatch) -> Routes | None:
        if (routes := microbatch.input_columns.get(ROUTES)) is None:
            return None
        tokens, (_, layers, per_token) = len(microbatch.tokens), routes.shape
        padding = np.empty((tokens - len(routes), layers, per_token), routes.dtype)
        padding[:] = np.arange(per_token)  # any experts will do, as long as they differ
        targets_by_row = np.bincount(microbatch.rows, minlength=tokens)
        # With experts, tensor parallelism is always sequence parallelism, so each rank routes a slice of the tokens.
        share = tokens // self.groups.tensor.size()
        own = slice(share * self.groups.tensor.rank(), share * (self.groups.tensor.rank() + 1))
        self.counts.append({})
        experts = on_device(np.concatenate([routes, padding])[own], self.device)
        return Routes(experts, on_device(targets_by_row[own], self.device), self.counts[-1])

    def counts_of_the_pass(self) -> Tensor | None:
        """Summed over this rank's layers and microbatches."""
        pairs = [pair for by_layer in self.counts for pair in by_layer.values()]
        return torch.stack(pairs).sum(0) if pairs else None


class _ExpertChoice:
    """Stands in one router where Megatron expects its `RouterReplay`."""

    def __init__(self, kind: Experts, expert_layer: int) -> None:
        self.kind, self.expert_layer = kind, expert_layer
        self.routes: Routes | None = None

    def take_routes(self, layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Runs before every call of the layer, including the one that recompute makes in the backward pass."""
        self.routes = kwargs["packed_seq_params"].routes

    def get_replay_topk(self, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        """The chosen experts' scores, and their numbers."""
        routes, self.routes = self.routes, None
        experts = best_experts(scores.detach(), self.kind) if routes is None else self._replayed(routes, scores)
        return scores.gather(1, experts), experts

    def _replayed(self, routes: Routes, scores: Tensor) -> Tensor:
        experts = routes.experts[:, self.expert_layer].long()
        if self.expert_layer not in routes.counts:  # or this is the recompute
            own_experts = best_experts(scores.detach(), self.kind)
            changed = (own_experts.sort(dim=1).values != experts).any(dim=1)
            targets = routes.targets_by_row
            routes.counts[self.expert_layer] = torch.stack([(targets * changed).sum(), targets.sum()])
        return experts
