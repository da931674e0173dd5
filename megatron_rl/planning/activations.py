"""How many values a layer keeps or makes for each token on a rank. The factors count tensors, as traces show them."""

from typing import NamedTuple

from megatron_rl.config.schema import Config, ParallelConfig
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.attention_kinds import Attention, DeltaNet, LatentAttention
from megatron_rl.models.layer_kinds import Layer
from megatron_rl.models.mlp_kinds import Experts
from megatron_rl.planning import layout


class Widths:
    def __init__(self, config: Config, model: Architecture, layer: Layer) -> None:
        parallel, tensor = config.parallel, config.parallel.tensor
        fused = config.model.layers == "transformer_engine" or config.model.fp8
        norm_copies = model.zero_centred_norms and not fused  # such a norm also keeps its result before the weight
        self.residual = residual_width(parallel, model)
        ffn, routed = layer.mlp.width / tensor, 0.0
        if isinstance(layer.mlp, Experts):
            ffn = ffn * layer.mlp.per_token + layer.mlp.shared_width / tensor
            routed = layer.mlp.per_token * model.hidden_size / (tensor if parallel.expert > 1 else 1)

        match layer.attention:
            case Attention() as kind:
                attention = _plain(kind, config, copies_by_a_norm=(1 if fused else 2) + norm_copies)
            case LatentAttention() as kind:
                attention = _latent(kind, tensor, self.residual / model.hidden_size)
            case DeltaNet() as kind:
                attention = _delta_net(kind, tensor)

        around_a_norm = (2 + norm_copies) * self.residual
        self.kept_by_attention = around_a_norm + attention.kept
        self.kept_by_a_layer = self.kept_by_attention + around_a_norm + (3 if fused else 5) * ffn + routed
        self.mlp_backward = 2 * model.hidden_size + 2 * ffn + 2 * routed
        self.attention_backward = 2 * self.residual + attention.backward
        self.gathered_key_backward = attention.gathered_key_backward


def residual_width(parallel: ParallelConfig, model: Architecture) -> float:
    return model.hidden_size / (parallel.tensor if layout.uses_sequence_parallel(parallel, model) else 1)


class _AttentionWidths(NamedTuple):
    kept: float
    backward: float
    gathered_key_backward: float  # for each key that shared prefixes or context slices gather


def _plain(kind: Attention, config: Config, copies_by_a_norm: int) -> _AttentionWidths:
    query = max(kind.heads / config.parallel.tensor, 1) * kind.head_size
    key = max(kind.kv_heads / config.parallel.tensor, 1) * kind.head_size
    # The rotated query and key, the value and the output; the norms of query and key keep their inputs too.
    kept = (2 + kind.qk_norm * copies_by_a_norm) * (query + key) + 2 * query * kind.output_gate
    kept -= key * (config.train.recompute == "attention" and kind.qk_norm)
    # Keys and values with their gradients, which flash attention first computes for every query head.
    return _AttentionWidths(kept, 4 * query, 4 * key + 2 * query * (query > key))


def _latent(kind: LatentAttention, tensor: int, share_of_tokens: float) -> _AttentionWidths:
    padded, output = kind.heads / tensor * kind.head_size, kind.heads / tensor * kind.value_size
    latents = 2 * (kind.query_rank + kind.kv_rank) * share_of_tokens  # before and after their norms
    kept = latents + 4 * padded + output * (output < padded)  # query, key, value and output, and that without padding
    return _AttentionWidths(kept, 4 * padded, 4 * padded)


def _delta_net(kind: DeltaNet, tensor: int) -> _AttentionWidths:
    keys, values = kind.key_heads / tensor * kind.key_size, kind.value_heads / tensor * kind.value_size
    qkv = 2 * keys + values
    return _AttentionWidths(qkv + 2 * values, 4 * qkv, 8 * qkv)
