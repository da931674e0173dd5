"""Shapes of the Qwen3 models, so that `megatron-rl check` works on a node that cannot reach the hub."""

from typing import Any

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
_EXPERTS = {
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def _qwen3(layers: int, hidden: int, ffn: int, heads: int, **other: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn, "num_attention_heads": heads}
    return _QWEN3 | sizes | other


PUBLISHED_CONFIGS = {
    "Qwen/Qwen3-0.6B": _qwen3(28, 1024, 3072, 16, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": _qwen3(36, 4096, 12288, 32),
    "Qwen/Qwen3-14B": _qwen3(40, 5120, 17408, 40),
    "Qwen/Qwen3-32B": _qwen3(64, 5120, 25600, 64),
    "Qwen/Qwen3-30B-A3B": _qwen3(48, 2048, 6144, 32, moe_intermediate_size=768, **_EXPERTS),
    "Qwen/Qwen3-235B-A22B": _qwen3(94, 4096, 12288, 64, moe_intermediate_size=1536, **_EXPERTS),
}
