"""A mixture of experts. Its weights have the names that they have in Megatron's own."""

from typing import Any

import torch
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from megatron_rl.kernels.layers.routing import best_experts, expert_weights, router_logits
from megatron_rl.models.mlp_kinds import Experts
from megatron_rl.policy.layers.common import Linears
from megatron_rl.policy.layers.dispatch import Dispatch, dispatch_for
from megatron_rl.policy.layers.expert_networks import expert_networks
from megatron_rl.policy.layers.inputs import LayerInputs


class Router(torch.nn.Module):
    expert_bias: Tensor | None

    def __init__(self, config: Any, kind: Experts) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(kind.count, config.hidden_size))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]  # as for a norm
        bias = torch.empty(kind.count, dtype=torch.float32) if kind.scoring == "biased_sigmoid" else None
        self.register_buffer("expert_bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return router_logits(x, self.weight)


class ExpertsLayer(MegatronModule):
    """With experts, tensor parallelism is always sequence parallelism, so each rank routes a slice of the tokens."""

    def __init__(self, config: Any, kind: Experts, expert_layer: int, pg_collection: Any) -> None:
        super().__init__(config)
        self.kind = kind
        self.expert_layer = expert_layer
        self.groups = pg_collection
        self.tp_group = pg_collection.tp
        self.router = Router(config, kind)
        self.experts = expert_networks(config, kind, pg_collection)
        self.shared_experts = None
        if kind.shared_width:
            linears = Linears.of(config)
            parts = MLPSubmodules(linear_fc1=linears.column, linear_fc2=linears.row)
            self.shared_experts = SharedExpertMLP(config, parts, kind.shared_gate, pg_collection)

    def forward(self, hidden_states: Tensor, inputs: LayerInputs) -> Tensor:
        x = hidden_states.squeeze(1)
        logits = self.router(x)
        is_recompute = self.expert_layer in inputs.dispatches
        if not is_recompute:
            inputs.dispatches[self.expert_layer] = self._dispatch(logits, inputs)
        dispatch = inputs.dispatches[self.expert_layer]

        rows = dispatch.send(x)
        row_weights = dispatch.send_weights(expert_weights(logits, dispatch.experts, self.kind))
        rows = self.experts(rows, dispatch.placement.ends, row_weights)
        out = (dispatch.bring_back_nothing(rows) if is_recompute else dispatch.bring_back(rows)).unsqueeze(1)
        return out if self.shared_experts is None else out + self.shared_experts(hidden_states)

    def _dispatch(self, logits: Tensor, inputs: LayerInputs) -> Dispatch:
        experts = best_experts(logits, self.router.expert_bias, self.kind)
        traffic = None
        if routes := inputs.routes:
            experts = routes.in_place_of(experts, self.expert_layer)
            traffic = None if routes.traffic is None else routes.traffic[self.expert_layer]
        return dispatch_for(experts, self.kind, self.groups, inputs.most_tokens // self.tp_group.size(), traffic)
