"""The two modules that replace Megatron's own in its layer specs."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.kernels.attention import Segments, rotate, segment_attention
from megatron_rl.policy.route_replay import Routes


@dataclass
class LayerInputs(PackedSeqParams):
    """Rides through Megatron's layers as their `packed_seq_params`."""

    segments: Segments | None = None
    rotary: tuple[Tensor, Tensor] | None = None
    routes: Routes | None = None

    @classmethod
    def of(cls, segments: Segments, rotary: tuple[Tensor, Tensor]) -> "LayerInputs":
        inputs = cls(segments=segments, rotary=rotary)
        # Transformer Engine's attention reads these, and is only given flat microbatches.
        inputs.qkv_format = "thd"
        inputs.cu_seqlens_q = inputs.cu_seqlens_kv = segments.query_bounds
        inputs.max_seqlen_q = inputs.max_seqlen_kv = segments.longest[0]
        return inputs


class RMSNorm(torch.nn.RMSNorm):
    """The local spec's own norm refuses sequence parallelism."""

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype, device=torch.cuda.current_device())
        # Megatron sums a replicated weight's gradient over tensor ranks only if this is set.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class PackedAttention(torch.nn.Module):
    """Rotates by explicit positions, which Megatron's RoPE ignores, then attends by segments."""

    def __init__(self, config: Any, pg_collection: Any, flat_attention: Any = None, **kwargs: Any) -> None:
        super().__init__()
        self.context_group = pg_collection.cp
        self.flat = flat_attention(config=config, pg_collection=pg_collection, **kwargs) if flat_attention else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        *,
        packed_seq_params: LayerInputs,
        **kwargs: Any,
    ) -> Tensor:
        segments, rotary = packed_seq_params.segments, packed_seq_params.rotary
        assert segments is not None and rotary is not None
        query, key = rotate(query, *rotary), rotate(key, *rotary)
        if self.flat is not None and segments.key_index is None:
            return self.flat(query, key, value.contiguous(), mask, packed_seq_params=packed_seq_params, **kwargs)
        if self.context_group.size() > 1:
            gathered = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self.context_group)
            key, value = gathered.unbind(1)
        return segment_attention(query, key, value, segments)
