"""A router's arithmetic: scores for all experts, the choice among them, and the weights of the chosen."""

import math
from typing import Any

import torch
from torch import Tensor

from megatron_rl.models.mlp_kinds import Experts


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """In float32, since rounding would change which experts are chosen."""
    if x.is_cuda and x.dtype == torch.bfloat16:
        return _WideningLinear.apply(x, weight)
    return x.float() @ weight.float().T


class _WideningLinear(torch.autograd.Function):
    """Gives the result of float32 copies of bfloat16 factors, without making those."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = x.new_empty(len(x), len(weight), dtype=torch.float32)
        return torch.addmm(out, x, weight.T, out_dtype=out.dtype, beta=0, out=out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x


def expert_weights(logits: Tensor, experts: Tensor, kind: Experts) -> Tensor:
    """What the results of a token's experts are multiplied by."""
    if kind.scoring == "biased_sigmoid":
        weights = logits.gather(1, experts).sigmoid()
        if kind.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    else:
        weights = logits.gather(1, experts).softmax(1) if kind.normalize else logits.softmax(1).gather(1, experts)
    return weights if kind.scale == 1 else weights * kind.scale


def best_experts(logits: Tensor, bias: Tensor | None, kind: Experts) -> Tensor:
    """From [tokens, experts] to [tokens, experts per token].

    A group's score is the sum of its best two, as in transformers and SGLang. Megatron's own choice sums
    per_token // groups_per_token of them, which is another model unless that happens to be two.
    """
    scores = logits.detach() if bias is None else logits.detach().sigmoid() + bias
    if kind.groups_per_token < kind.groups:
        by_group = scores.unflatten(1, (kind.groups, -1))
        best_groups = by_group.topk(2).values.sum(-1).topk(kind.groups_per_token).indices
        is_closed = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
        scores = by_group.masked_fill(is_closed[..., None], -math.inf).flatten(1)
    return scores.topk(kind.per_token, sorted=False).indices
