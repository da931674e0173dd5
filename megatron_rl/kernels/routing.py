"""Chooses each token's experts from the router's scores."""

import math

import torch
from torch import Tensor

from megatron_rl.models.mlp_kinds import Experts


def best_experts(scores: Tensor, kind: Experts) -> Tensor:
    """From [tokens, experts] to [tokens, experts per token].

    A group's score is the sum of its best two, as in transformers and SGLang. Megatron's own choice sums
    per_token // groups_per_token of them, which is another model unless that happens to be two.
    """
    if kind.groups_per_token < kind.groups:
        by_group = scores.unflatten(1, (kind.groups, -1))
        best_groups = by_group.topk(2).values.sum(-1).topk(kind.groups_per_token).indices
        is_closed = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
        scores = by_group.masked_fill(is_closed[..., None], -math.inf).flatten(1)
    return scores.topk(kind.per_token).indices
