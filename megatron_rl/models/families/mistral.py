"""Mistral, which is Llama with a sliding window that is on by default."""

from collections.abc import Iterator

from megatron_rl.models.families.family import Family


class Mistral(Family):
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    sglang_loads_fp8_blocks = False

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        yield from self.short_sliding_window()
