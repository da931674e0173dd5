"""DeepSeek-V3 and the models in its form, such as R1 and V3.1: latent attention over sigmoid experts."""

from collections.abc import Iterator

from megatron_rl.models.attention_kinds import LatentAttention
from megatron_rl.models.families.sigmoid_experts import SigmoidExperts
from megatron_rl.models.rope import yarn_sharpening
from megatron_rl.runtime.errors import InputError


class DeepseekV3(SigmoidExperts):
    defaults = {
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
        "rope_interleave": True,
    }
    sglang_module: str | None = "deepseek_v2"

    def attention(self, layer: int) -> LatentAttention:
        rotary_size = self.whole_number("qk_rope_head_dim")
        if rotary_size % 2:
            raise InputError(f"qk_rope_head_dim must be even, not {rotary_size}")
        return LatentAttention(
            heads=self.whole_number("num_attention_heads"),
            query_rank=self.whole_number("q_lora_rank", default=0),
            kv_rank=self.whole_number("kv_lora_rank"),
            plain_size=self.whole_number("qk_nope_head_dim"),
            rotary_size=rotary_size,
            value_size=self.whole_number("v_head_dim"),
            interleaved=bool(self.config["rope_interleave"]),
            sharpening=yarn_sharpening(self.rope),
        )

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        yield from self.keys_that_are_set("attention_bias")
        if self.config.get("num_key_value_heads") not in (None, self.config.get("num_attention_heads")):
            yield "num_key_value_heads other than num_attention_heads"
        # In these two cases transformers and SGLang would compute different models.
        if self.rope["rope_type"] == "llama3":
            yield "rope_type 'llama3' with latent attention"
        mscale = self.rope.get("mscale")
        for_all = self.rope.get("mscale_all_dim")
        if (mscale is None) != (for_all is None) and mscale != 1:
            yield "only one of YaRN's mscale and mscale_all_dim"
