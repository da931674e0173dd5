"""The modules that replace Megatron's own in its layer specs, and what they are given besides the hidden states."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, gather_from_sequence_parallel_region
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megatron_rl.kernels.attention import Segments, rotate, segment_attention
from megatron_rl.kernels.delta_rule import Bounds
from megatron_rl.policy.route_replay import Routes


@dataclass
class LayerInputs(PackedSeqParams):
    """Rides through Megatron's layers as their `packed_seq_params`."""

    segments: Segments | None = None
    rotary: tuple[Tensor, Tensor] | None = None
    routes: Routes | None = None
    histories: Bounds | None = None  # of the segments' keys, over which a delta net runs

    @classmethod
    def of(cls, segments: Segments, rotary: tuple[Tensor, Tensor]) -> "LayerInputs":
        inputs = cls(segments=segments, rotary=rotary, histories=Bounds(segments.key_lengths, segments.device))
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
        self.zero_centred = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        if not self.zero_centred:
            return super().forward(x)
        normed = F.rms_norm(x, self.normalized_shape, eps=self.eps)
        return torch.addcmul(normed, normed, self.weight)  # in bfloat16, 1 + weight would round a small weight away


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
        return attend(query, key, value, segments, self.context_group)


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, context_group: Any) -> Tensor:
    """A segment's keys may lie on any context rank."""
    if context_group.size() > 1:
        key, value = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=context_group).unbind(1)
    return segment_attention(query, key, value, segments)


class OwnAttention(MegatronModule):
    """Takes the whole place of Megatron's attention in a layer, and is built of its tensor-parallel linear layers."""

    def __init__(self, config: Any, pg_collection: Any) -> None:
        super().__init__(config)
        self.tp_group, self.context_group = pg_collection.tp, pg_collection.cp  # Megatron looks for the former's name
        self.column_class, self.row_class = ColumnParallelLinear, RowParallelLinear
        if config.transformer_impl == "transformer_engine":
            from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TERowParallelLinear

            self.column_class, self.row_class = TEColumnParallelLinear, TERowParallelLinear

    def linear_to_heads(self, inputs: int, outputs: int) -> Any:
        """Gives each tensor rank its own heads, for all tokens."""
        return self.column_class(inputs, outputs, gather_output=False, **self._linear_options())

    def linear_from_heads(self, inputs: int, outputs: int) -> Any:
        return self.row_class(inputs, outputs, input_is_parallel=True, **self._linear_options())

    def _linear_options(self) -> dict[str, Any]:
        plain = {"bias": False, "skip_bias_add": True, "is_expert": False}
        return plain | {"config": self.config, "init_method": self.config.init_method, "tp_group": self.tp_group}
