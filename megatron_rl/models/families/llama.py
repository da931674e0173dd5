"""Llama, and the many models that are published in its form, such as SmolLM2."""

from megatron_rl.models.families.family import Family


class Llama(Family):
    defaults = {"max_position_embeddings": 2048}
    refused_keys = ("attention_bias", "mlp_bias")
    sglang_loads_fp8_blocks = False
