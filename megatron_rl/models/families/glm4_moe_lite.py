"""GLM-4.7-Flash, which is DeepSeek-V3 with other defaults and another way of naming its dense layers."""

from collections.abc import Iterator

from megatron_rl.models.families.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    defaults = {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.8,
        "q_lora_rank": 768,
        "rope_interleave": True,
    }
    sglang_module = None
    sglang_ties_embeddings = False

    def dense_layers(self) -> int:
        return self.list_by_layer("mlp_layer_types").count("dense") if self.config.get("mlp_layer_types") else 1

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        dense = self.dense_layers()
        types = self.config.get("mlp_layer_types") or []
        if any(name != "sparse" for name in types[dense:]):
            yield "mlp_layer_types other than dense ones followed by sparse ones"
        # transformers reads only mlp_layer_types, and SGLang only this key.
        if self.keys_that_differ(first_k_dense_replace=dense):
            yield f"a first_k_dense_replace other than the {dense} dense layers of mlp_layer_types"
