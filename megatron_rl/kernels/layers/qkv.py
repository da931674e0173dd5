"""Takes queries, keys and values out of their joint projection, with the norm and rotation of the first two."""

from typing import NamedTuple

from torch import Tensor

from megatron_rl.kernels import choices
from megatron_rl.kernels.layers.norm import Norm, plain_norm
from megatron_rl.kernels.layers.rotary import RotaryTable, rotate

type HeadNorms = tuple[Norm, Norm] | None  # of the queries and of the keys


class Heads(NamedTuple):
    """Each is [tokens, heads, head size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor | None


def split_heads(qkv: Tensor, gated: bool, norms: HeadNorms, rotary: RotaryTable) -> Heads:
    """`qkv` is [tokens, key heads, slots, head size]. The slots hold queries, any gates, the key and the value."""
    if choices.takes("rotation", qkv):
        from megatron_rl.kernels.layers import qkv_triton

        return qkv_triton.split_heads(qkv, gated, norms, rotary)
    query, gate, key, value = (part.flatten(1, 2) for part in slots(qkv, gated))
    if norms:
        query = plain_norm(query, norms[0])
        key = plain_norm(key, norms[1])
    return Heads(rotate(query, *rotary), rotate(key, *rotary), value.contiguous(), gate if gated else None)


def slots(qkv: Tensor, gated: bool) -> tuple[Tensor, ...]:
    """Views of the queries, gates, keys and values."""
    queries = (qkv.shape[2] - 2) // (1 + gated)
    return qkv.split_with_sizes([queries, queries * gated, 1, 1], 2)
