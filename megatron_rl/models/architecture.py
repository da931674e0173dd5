"""Model families, and what a Hugging Face config.json says about a model's shape."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_rl.runtime.errors import InputError

TOKENIZER_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
LLAMA3_ROPE_FIELDS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Family:
    """What sets a family apart. The weight table in models/mapping.py covers every combination of these."""

    qkv_bias: bool = False
    qk_norm: bool = False
    experts: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)  # what transformers assumes for keys that a file omits


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
FAMILIES = {
    "llama": Family(defaults={"max_position_embeddings": 2048}),
    "mistral": Family(defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": Family(qkv_bias=True, defaults=_QWEN),
    "qwen3": Family(qk_norm=True, defaults=_QWEN | {"head_dim": 128}),
    "qwen3_moe": Family(qk_norm=True, experts=True, defaults=_QWEN | {"num_key_value_heads": 4}),
}


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    hidden_size: int
    ffn_size: int  # of one expert, where there are experts
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    llama3_rope: tuple[float, ...] | None  # the values of LLAMA3_ROPE_FIELDS
    tied_embeddings: bool
    qkv_bias: bool
    qk_norm: bool
    experts: int
    experts_per_token: int
    normalize_top_experts: bool

    @property
    def attention_parameters(self) -> int:
        """In one layer's matrices."""
        return 2 * self.hidden_size * self.head_size * (self.heads + self.kv_heads)

    @property
    def mlp_parameters(self) -> int:
        """In one layer's MLP, or in one expert."""
        return 3 * self.hidden_size * self.ffn_size

    def forward_flops(self, tokens: float, attention_pairs: float, scored_rows: float) -> float:
        active = self.attention_parameters + self.mlp_parameters * max(self.experts_per_token, 1)
        layer = 2 * active * tokens + 4 * self.heads * self.head_size * attention_pairs
        return self.layers * layer + 2 * self.hidden_size * self.vocab_size * scored_rows


def model_folder(path: str, patterns: tuple[str, ...] = ("config.json",)) -> Path:
    """The local folder of a model, after downloading the files that match `patterns` if it is a hub name."""
    if Path(path).is_dir():
        return Path(path).resolve()
    if path.startswith(("/", ".", "~")) or path.count("/") > 1 or Path(path).exists():
        raise InputError(f"{path} is not a folder; give a Hugging Face model folder or a hub name")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(path, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except Exception as error:
        raise HubUnavailable(
            f"{path} is not a folder, and the hub did not give it ({type(error).__name__}); "
            "check the name, log in if the model is gated, or download it and give the folder"
        ) from None


def download_model(path: str) -> Path:
    return model_folder(path, (*TOKENIZER_FILES, "*.safetensors"))


class HubUnavailable(InputError):
    """A hub name could not be fetched."""


def read_architecture(folder: Path) -> Architecture:
    file = folder / "config.json"
    try:
        given = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file} ({error}); a model folder needs its Hugging Face config.json") from None
    try:
        return parse_architecture(given if isinstance(given, dict) else {})
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def parse_architecture(given: dict[str, Any]) -> Architecture:
    name = str(given.get("model_type"))
    if name not in FAMILIES:
        raise InputError(f"model_type {name!r} is not implemented; the families are {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    config = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, **family.defaults, **given}
    config.setdefault("num_experts", config.get("num_local_experts"))
    rope = {"rope_theta": config["rope_theta"], **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    rope.setdefault("rope_type", rope.get("type", "default"))

    def number(key: str, source: dict[str, Any] = config, kinds: tuple[type, ...] = (int,)) -> Any:
        if type(source.get(key)) not in kinds or not source[key] > 0:
            raise InputError(f"{key} must be a positive number, not {source.get(key)!r}")
        return source[key]

    number("max_position_embeddings")
    if unsupported := _unsupported_features(name, config, rope):
        raise InputError(f"not implemented, and never approximated: {'; '.join(unsupported)}")
    heads, real = number("num_attention_heads"), (int, float)
    kv_heads = number("num_key_value_heads") if config.get("num_key_value_heads") else heads
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    scaled = rope["rope_type"] == "llama3"
    return Architecture(
        family=name,
        vocab_size=number("vocab_size"),
        hidden_size=number("hidden_size"),
        ffn_size=number("moe_intermediate_size" if family.experts else "intermediate_size"),
        layers=number("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=number("head_dim") if config.get("head_dim") else config["hidden_size"] // heads,
        max_positions=config["max_position_embeddings"],
        norm_eps=number("rms_norm_eps", kinds=real),
        rope_theta=float(number("rope_theta", rope, real)),
        llama3_rope=tuple(float(number(key, rope, real)) for key in LLAMA3_ROPE_FIELDS) if scaled else None,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        qkv_bias=family.qkv_bias,
        qk_norm=family.qk_norm,
        experts=number("num_experts") if family.experts else 0,
        experts_per_token=number("num_experts_per_tok") if family.experts else 0,
        normalize_top_experts=family.experts and bool(config.get("norm_topk_prob")),
    )


def _unsupported_features(family: str, config: dict[str, Any], rope: dict[str, Any]) -> list[str]:
    window = config.get("sliding_window") if family == "mistral" or config.get("use_sliding_window") else None
    classes = config.get("architectures") or ["ForCausalLM"]
    found = {
        # A window that spans the whole context hides nothing.
        f"sliding_window {window}": window and window < config["max_position_embeddings"],
        f"layer_types {sorted(set(config.get('layer_types') or []))}": set(config.get("layer_types") or [])
        - {"full_attention"},
        "quantised weights (quantization_config)": config.get("quantization_config"),
        f"rope_type {rope['rope_type']!r}": rope["rope_type"] not in ("default", "llama3"),
        "partial_rotary_factor": (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1,
        "rope_interleaved": config.get("rope_interleaved"),
        f"hidden_act {config.get('hidden_act')!r}": config.get("hidden_act", "silu") not in ("silu", "swish"),
        "attention_bias": config.get("attention_bias") and family not in ("qwen2", "mistral"),
        "mlp_bias": config.get("mlp_bias") and family == "llama",
        "dense layers among experts (mlp_only_layers)": config.get("mlp_only_layers"),
        "dense layers among experts (decoder_sparse_step)": config.get("decoder_sparse_step", 1) != 1,
        "norm_topk_prob with num_experts_per_tok 1": config.get("norm_topk_prob")
        and config.get("num_experts_per_tok") == 1,
        f"architectures {classes}": not str(classes[0]).endswith("ForCausalLM"),
    }
    return [feature for feature, present in found.items() if present]
