"""What the families have in common. Each one overrides only where it differs from a plain pre-norm decoder."""

from collections.abc import Iterator
from typing import Any

from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_kinds import Attention, DenseMLP, Experts, Layer
from megatron_rl.models.rope import read_llama3, read_yarn, unsupported_in_yarn
from megatron_rl.runtime.errors import InputError

MAX_LAYERS = 4096


class Family:
    """Reads one model's config.json.

    A key that changes what transformers computes must be either read here or named by `unsupported`. Nothing else
    would notice it, and the model would train as a different one.
    """

    defaults: dict[str, Any] = {}  # what transformers assumes for the keys that a file leaves out
    sglang_module: str | None = None  # the file in sglang/srt/models that serves it, unless that is named model_type
    # False if that file ignores tie_word_embeddings. A tied embedding is then synced and exported as the head too.
    sglang_ties_embeddings = True

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, **self.defaults, **config}
        # transformers 4 calls these settings rope_scaling, and transformers 5 rope_parameters.
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        self.rope = {"rope_theta": self.config["rope_theta"], "rope_type": rope.get("type", "default"), **rope}

    def attention(self, layer: int) -> Attention:
        heads = self.whole_number("num_attention_heads")
        kv_heads = self.whole_number("num_key_value_heads", default=heads)
        if heads % kv_heads:
            raise InputError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
        head_size = self.whole_number("head_dim", default=self.whole_number("hidden_size") // heads)
        return Attention(heads, kv_heads, head_size)

    def mlp(self, layer: int) -> DenseMLP | Experts:
        return DenseMLP(self.whole_number("intermediate_size"))

    def unsupported(self) -> Iterator[str]:
        """Names each setting of this config that is not implemented."""
        config, rope = self.config, self.rope
        if set(config.get("layer_types") or []) - {"full_attention"}:
            yield f"layer_types {sorted(set(config['layer_types']))}"
        if config.get("quantization_config"):
            yield "quantised weights (quantization_config)"
        if rope["rope_type"] not in ("default", "llama3", "yarn"):
            yield f"rope_type {rope['rope_type']!r}"
        if rope["rope_type"] == "yarn":
            yield from unsupported_in_yarn(rope)
            if config.get("original_max_position_embeddings"):  # transformers reads it there, and SGLang does not
                yield "original_max_position_embeddings outside the rope settings"
        if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
            yield "partial_rotary_factor"
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            yield f"hidden_act {config['hidden_act']!r}"
        if (classes := config.get("architectures")) and not str(classes[0]).endswith("ForCausalLM"):
            yield f"architectures {classes}"
        if config.get("use_sliding_window"):
            yield from self.short_sliding_window()
        yield from self.keys_that_are_set("rope_interleaved")

    def architecture(self) -> Architecture:
        if unsupported := list(dict.fromkeys(self.unsupported())):
            raise InputError(f"not implemented, and never approximated: {'; '.join(unsupported)}")
        layers = self.whole_number("num_hidden_layers")
        if layers > MAX_LAYERS:
            raise InputError(f"num_hidden_layers must be at most {MAX_LAYERS}, not {layers}")
        max_positions = self.whole_number("max_position_embeddings")
        tied = bool(self.config.get("tie_word_embeddings"))
        return Architecture(
            family=self.config["model_type"],
            vocab_size=self.whole_number("vocab_size"),
            hidden_size=self.whole_number("hidden_size"),
            max_positions=max_positions,
            norm_eps=_positive(self.config, "rms_norm_eps", int, float),
            rope_theta=float(_positive(self.rope, "rope_theta", int, float)),
            llama3_rope=read_llama3(self.rope) if self.rope["rope_type"] == "llama3" else None,
            yarn=read_yarn(self.rope, max_positions) if self.rope["rope_type"] == "yarn" else None,
            tied_embeddings=tied,
            repeats_tied_head=tied and not self.sglang_ties_embeddings,
            layers=tuple(Layer(self.attention(layer), self.mlp(layer)) for layer in range(layers)),
        )

    def whole_number(self, key: str, default: int | None = None) -> int:
        if default is not None and not self.config.get(key):
            return default
        return _positive(self.config, key, int)

    def keys_that_are_set(self, *keys: str) -> list[str]:
        return [key for key in keys if self.config.get(key)]

    def short_sliding_window(self) -> Iterator[str]:
        """Names the sliding window, unless it spans the whole context and so hides nothing."""
        window = self.config.get("sliding_window")
        if window and window < self.whole_number("max_position_embeddings"):
            yield f"sliding_window {window}"


def _positive(source: dict[str, Any], key: str, *types: type) -> Any:
    value: Any = source.get(key)
    if type(value) not in types or not value > 0:
        raise InputError(f"{key} must be a positive number, not {value!r}")
    return value
