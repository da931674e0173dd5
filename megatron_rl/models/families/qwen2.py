"""Qwen2 and Qwen2.5, whose query, key and value projections always have a bias."""

from dataclasses import replace

from megatron_rl.models.families.family import Family
from megatron_rl.models.layer_kinds import Attention


class Qwen2(Family):
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 32}

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=True)
