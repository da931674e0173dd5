"""CPU twins of the torch operators that exist only on CUDA."""

import math
from itertools import pairwise

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten


def attend(query, key, value, causal, bias=None, grad=None):
    """The output, or with `grad` the three gradients. Tensors are [..., heads, tokens, head size]."""
    queries, keys, scale = query.shape[-2], key.shape[-2], 1 / math.sqrt(query.shape[-1])
    heads_per_key = query.shape[-3] // key.shape[-3]
    query = query.float()
    key, value = (x.float().repeat_interleave(heads_per_key, -3) for x in (key, value))
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    if causal:  # the diagonal ends at the bottom right
        scores.masked_fill_(~torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries), -math.inf)
    weights = scores.softmax(-1)
    if grad is None:
        return [weights @ value]
    weights_grad = grad.float() @ value.mT
    scores_grad = weights * (weights_grad - (weights_grad * weights).sum(-1, keepdim=True)) * scale
    by_query_head = (scores_grad.mT @ query, weights.mT @ grad.float())
    return [scores_grad @ key, *(x.unflatten(-3, (-1, heads_per_key)).sum(-3) for x in by_query_head)]


def varlen(query, key, value, query_bounds, key_bounds, max_queries, max_keys, causal=False, *_, grad=None):
    """Tensors are [tokens, heads, head size]."""
    results = []
    for query_ends, key_ends in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        rows, columns = slice(*query_ends), slice(*key_ends)
        assert len(query[rows]) <= max_queries and len(key[columns]) <= max_keys, "a card would drop tokens"
        segment = [x.transpose(0, 1) for x in (query[rows], key[columns], value[columns])]
        results.append(attend(*segment, causal, grad=None if grad is None else grad[rows].transpose(0, 1)))
    return [torch.cat(parts, 1).transpose(0, 1) for parts in zip(*results)]


def varlen_backward(grad, query, key, value, out, log_sum_exp, *rest):
    return varlen(query, key, value, *rest, grad=grad)


def efficient(query, key, value, bias, wants_log_sum_exp, dropout=0.0, is_causal=False, *, grad=None):
    assert not is_causal or query.shape[-2] == key.shape[-2], "this kernel's diagonal starts at the top left"
    return attend(query, key, value, is_causal, bias, grad)


def efficient_backward(grad, query, key, value, bias, out, log_sum_exp, seed, offset, dropout, wanted, is_causal=False):
    return efficient(query, key, value, bias, False, dropout, is_causal, grad=grad)


def widening_addmm(base, left, right, out_dtype, *, beta=1, alpha=1, out):
    return torch.addmm(base, left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha, out=out)


OPERATOR_TWINS = {
    "aten.addmm.dtype_out": widening_addmm,
    "aten._fused_rms_norm.default": decomposition_table[aten._fused_rms_norm.default],
    "aten._fused_rms_norm_backward.default": decomposition_table[aten._fused_rms_norm_backward.default],
    "aten._scaled_dot_product_efficient_attention.default": efficient,
    "aten._scaled_dot_product_efficient_attention_backward.default": efficient_backward,
    "torch_attn._varlen_attn.default": varlen,
    "torch_attn._varlen_attn_backward.default": varlen_backward,
}
