"""Llama, and the many models that are published in its form, such as SmolLM2."""

from collections.abc import Iterator

from megatron_rl.models.families.family import Family


class Llama(Family):
    defaults = {"max_position_embeddings": 2048}

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        yield from self.keys_that_are_set("attention_bias", "mlp_bias")
