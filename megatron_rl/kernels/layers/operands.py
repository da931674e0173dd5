"""What the norm and the rotation take and give, both in plain torch and as Triton kernels."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    zero_centred: bool  # whether it multiplies by 1 + weight


type HeadNorms = tuple[Norm, Norm] | None  # of the queries and of the keys


class Heads(NamedTuple):
    """Each is [tokens, heads, head size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor | None


def slots(qkv: Tensor, gated: bool) -> tuple[Tensor, ...]:
    """Views of the queries, gates, keys and values."""
    queries = (qkv.shape[2] - 2) // (1 + gated)
    return qkv.split_with_sizes([queries, queries * gated, 1, 1], 2)
