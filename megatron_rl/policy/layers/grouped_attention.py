"""Grouped-query attention over packed segments."""

from typing import Any

import torch
from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor

from megatron_rl.kernels.attention import segment_attention
from megatron_rl.kernels.layers.operands import slots
from megatron_rl.kernels.layers.qkv import split_heads
from megatron_rl.models.attention_kinds import Attention
from megatron_rl.policy.layers.common import AttentionLayer, RMSNorm
from megatron_rl.policy.layers.inputs import LayerInputs


class GroupedAttentionLayer(AttentionLayer):
    """Its weights have the names and the order of rows that they have in Megatron's own attention."""

    def __init__(self, config: Any, kind: Attention, pg_collection: Any) -> None:
        super().__init__(config, pg_collection)
        self.kind = kind
        self.norms_its_input = self.linears.normed_column is not None
        self.slots = kind.heads // kind.kv_heads * (1 + kind.output_gate) + 2  # for each key head
        rows = kind.kv_heads * self.slots * kind.head_size
        self.linear_proj = self.linear_from_heads(kind.heads * kind.head_size, config.hidden_size)
        self.linear_qkv = self.linear_to_heads(config.hidden_size, rows, kind.qkv_bias)
        if kind.qk_norm:  # by these names, Megatron sums their gradients over the tensor ranks
            self.q_layernorm = RMSNorm(config, kind.head_size)
            self.k_layernorm = RMSNorm(config, kind.head_size)

    def forward(self, hidden_states: Tensor, inputs: LayerInputs) -> Tensor:
        qkv = self._own_heads(self.linear_qkv(hidden_states)[0])
        out = self.between_linears(self._attend, qkv, inputs)
        return self.linear_proj(out.view(len(out), 1, -1))[0]

    def _own_heads(self, qkv: Tensor) -> Tensor:
        """To [tokens, key heads, slots, head size]."""
        kind = self.kind
        ranks_per_key_head = self.tp_group.size() // kind.kv_heads
        if ranks_per_key_head <= 1:
            return qkv.view(len(qkv), -1, self.slots, kind.head_size)
        # A rank has then computed a part of one key head's slots, and needs some of its queries and all of the rest.
        key_head, part = divmod(self.tp_group.rank(), ranks_per_key_head)
        whole = all_gather_last_dim_from_tensor_parallel_region(qkv, self.tp_group)
        whole = whole.view(len(qkv), kind.kv_heads, self.slots, kind.head_size)
        queries, gates, key, value = slots(whole[:, key_head : key_head + 1], kind.output_gate)
        return torch.cat([*(x.tensor_split(ranks_per_key_head, 2)[part] for x in (queries, gates)), key, value], 2)

    def _attend(self, qkv: Tensor, inputs: LayerInputs) -> Tensor:
        norms = (self.q_layernorm.for_kernels(), self.k_layernorm.for_kernels()) if self.kind.qk_norm else None
        heads = split_heads(qkv, self.kind.output_gate, norms, inputs.rotary)
        out = segment_attention(heads.query, heads.key, heads.value, inputs.segments, self.kept_in(inputs))
        return out if heads.gate is None else out * heads.gate.sigmoid()
