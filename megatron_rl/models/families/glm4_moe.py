"""GLM-4.5 to GLM-4.7: plain attention that rotates half of each head, over sigmoid experts."""

from dataclasses import replace

from megatron_rl.models.attention_kinds import Attention
from megatron_rl.models.families.sigmoid_experts import SigmoidExperts


class Glm4Moe(SigmoidExperts):
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.0,
    }
    sglang_ties_embeddings = False
    rotates_part_of_a_head = True

    def attention(self, layer: int) -> Attention:
        qkv_bias = bool(self.config.get("attention_bias"))
        qk_norm = bool(self.config.get("use_qk_norm"))
        return replace(self.plain_attention(), qkv_bias=qkv_bias, qk_norm=qk_norm)
