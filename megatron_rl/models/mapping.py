"""Where each slice of each Hugging Face tensor lies in Megatron's parameters. Serves import, export and sync."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from megatron_rl.models.architecture import Architecture

type Split = Literal["whole", "rows", "columns", "qkv", "gated"]

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# Megatron's name in a checkpoint -> how tensor ranks split it, and the Hugging Face tensors in it.
OUTER: dict[str, tuple[Split, tuple[str, ...]]] = {
    "embedding.word_embeddings.weight": ("rows", ("model.embed_tokens.weight",)),
    "decoder.final_layernorm.weight": ("whole", ("model.norm.weight",)),
    "output_layer.weight": ("rows", ("lm_head.weight",)),
}
IN_LAYER: dict[str, tuple[Split, tuple[str, ...]]] = {
    "self_attention.linear_qkv.layer_norm_weight": ("whole", ("input_layernorm.weight",)),
    "self_attention.linear_qkv.weight": ("qkv", tuple(f"{name}.weight" for name in _QKV)),
    "self_attention.linear_qkv.bias": ("qkv", tuple(f"{name}.bias" for name in _QKV)),
    "self_attention.q_layernorm.weight": ("whole", ("self_attn.q_norm.weight",)),
    "self_attention.k_layernorm.weight": ("whole", ("self_attn.k_norm.weight",)),
    "self_attention.linear_proj.weight": ("columns", ("self_attn.o_proj.weight",)),
    "mlp.linear_fc1.layer_norm_weight": ("whole", ("post_attention_layernorm.weight",)),
    "mlp.linear_fc1.weight": ("gated", ("mlp.gate_proj.weight", "mlp.up_proj.weight")),
    "mlp.linear_fc2.weight": ("columns", ("mlp.down_proj.weight",)),
    "pre_mlp_layernorm.weight": ("whole", ("post_attention_layernorm.weight",)),
    "mlp.router.weight": ("whole", ("mlp.gate.weight",)),
    "mlp.experts.experts.linear_fc1.weight": (
        "gated",
        ("mlp.experts.{expert}.gate_proj.weight", "mlp.experts.{expert}.up_proj.weight"),
    ),
    "mlp.experts.experts.linear_fc2.weight": ("columns", ("mlp.experts.{expert}.down_proj.weight",)),
}


class Place(NamedTuple):
    """A parameter, named the same way in every layout and under both layer specs."""

    name: str
    layer: int | None = None
    expert: int | None = None

    @property
    def checkpoint_key(self) -> str:
        return self.name if self.layer is None else f"decoder.layers.{self.layer}.{self.name}"


class Piece(NamedTuple):
    """`length` rows (dim 0) or columns (dim 1) of a Hugging Face tensor, and where they start in a parameter."""

    tensor: str
    dim: int
    start: int
    length: int
    offset: int


def locate(parameter: str, model: Architecture, first_layer: int = 0, first_expert: int = 0) -> Place:
    """From a parameter's name in a model chunk, under either spec."""
    if parameter in OUTER:
        tied = model.tied_embeddings and parameter == "output_layer.weight"
        return Place("embedding.word_embeddings.weight" if tied else parameter)
    _, _, layer, name = parameter.split(".", 3)
    name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    if not model.experts:
        name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    if match := re.fullmatch(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?(linear_fc\d)\.weight(\d*)", name):
        expert = first_expert + int(match[1] or match[3])
        return Place(f"mlp.experts.experts.{match[2]}.weight", first_layer + int(layer), expert)
    return Place(name, first_layer + int(layer))


def places(model: Architecture) -> Iterator[Place]:
    """Every parameter of the whole model."""
    yield from (Place(name) for name in OUTER if not (model.tied_embeddings and name == "output_layer.weight"))
    absent = ["mlp.linear_fc"] if model.experts else ["pre_mlp_layernorm", "mlp.router"]
    absent += ["linear_qkv.bias"] * (not model.qkv_bias) + ["q_layernorm", "k_layernorm"] * (not model.qk_norm)
    for layer in range(model.layers):
        for name in IN_LAYER:
            if name.startswith("mlp.experts"):
                yield from (Place(name, layer, expert) for expert in range(model.experts))
            elif not any(part in name for part in absent):
                yield Place(name, layer)


def tensor_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Every Hugging Face tensor, in a fixed order."""
    return {name: _shape(name, model) for place in places(model) for name in _entry(place)[1]}


def outgoing_copies(model: Architecture) -> dict[str, str]:
    """Tensors to send and export under a second name too. SGLang's Qwen3-MoE ignores tie_word_embeddings."""
    return {"model.embed_tokens.weight": "lm_head.weight"} if model.experts and model.tied_embeddings else {}


def pieces(place: Place, model: Architecture, shard_shape: tuple[int, ...], shard_index: int) -> list[Piece]:
    """What one tensor rank's shard holds. Rows past the real vocabulary belong to no piece."""
    split, tensors = _entry(place)
    dim = int(split == "columns")
    size = shard_shape[dim]
    if split == "gated":  # each rank stacks its share of the gate on its share of the up projection
        return [Piece(name, 0, shard_index * size // 2, size // 2, i * size // 2) for i, name in enumerate(tensors)]
    blocks = model.kv_heads if split == "qkv" else 1  # q, k and v alternate, a key/value head at a time
    lengths = [_shape(name, model)[dim] // blocks for name in tensors]
    result, offset = [], 0 if split == "whole" else -shard_index * size
    for block in range(blocks):
        for name, length in zip(tensors, lengths):
            low, high = max(offset, 0), min(offset + length, size)
            if low < high:
                result.append(Piece(name, dim, block * length + low - offset, high - low, low))
            offset += length
    return result


def _entry(place: Place) -> tuple[Split, list[str]]:
    split, tensors = (OUTER if place.layer is None else IN_LAYER)[place.name]
    prefix = "" if place.layer is None else f"model.layers.{place.layer}."
    return split, [prefix + name.format(expert=place.expert) for name in tensors]


def _shape(tensor: str, model: Architecture) -> tuple[int, ...]:
    module, kind = tensor.split(".")[-2:]
    hidden, queries, keys = model.hidden_size, model.heads * model.head_size, model.kv_heads * model.head_size
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("embed_tokens", "lm_head"), (model.vocab_size, hidden)),
        **dict.fromkeys(("norm", "input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("q_norm", "k_norm"), (model.head_size,)),
        **dict.fromkeys(("k_proj", "v_proj"), (keys, hidden)),
        **dict.fromkeys(("gate_proj", "up_proj"), (model.ffn_size, hidden)),
        "q_proj": (queries, hidden),
        "o_proj": (hidden, queries),
        "down_proj": (hidden, model.ffn_size),
        "gate": (model.experts, hidden),
    }
    return shapes[module][: 1 if kind == "bias" else 2]
