"""Takes queries, keys and values out of their joint projection, with the norm and rotation of the first two."""

from torch import Tensor

from megatron_rl.kernels import choices
from megatron_rl.kernels.layers.norm import plain_norm
from megatron_rl.kernels.layers.operands import HeadNorms, Heads, slots
from megatron_rl.kernels.layers.rotary import RotaryTable, rotate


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
