"""CPU twins of the Triton kernels that a trainer launches. Each takes its kernel's arguments by name.

A kernel is still compiled for sm_90 and launched. One with no twin is an error, since its results would stay unwritten.
"""

import torch

from megatron_rl.kernels import rows_torch
from megatron_rl.kernels.attention import passes
from megatron_rl.kernels.attention.blocks import Attended
from megatron_rl.kernels.layers import rotary
from megatron_rl.kernels.token_sets import ChunkSets, SetGradient


def head_statistics(logits, columns, out, **_):
    out.copy_(rows_torch.statistics(logits.to(torch.float32, copy=True), columns, entropy_grad=True))


def head_gradient(logits, out, columns, row_state, **_):
    peak = row_state[0, :, None]
    rows_torch.gradient(logits.float() - peak, out, columns, row_state, entropy_grad=True, of_sets=None)


def gather_sets(logits, scored, kept, kept_bounds, kept_logits, out, **_):
    out.copy_(rows_torch.gather(logits.float(), ChunkSets(scored, kept, kept_bounds, kept_logits)))


def rewrite_set_gradient(out, scored, kept, kept_bounds, kept_logits, row_state, logprobs, **by_name):
    sets = ChunkSets(scored, kept, kept_bounds, kept_logits)
    terms = torch.zeros(out.shape)
    values = (by_name[name] for name in ("by_logprobs", "kept_mass", "by_kept_mass"))
    rows_torch.add_set_terms(terms, row_state, SetGradient(sets, logprobs, *values))
    for row, (peak, offset, entropy, by_all, by_entropy) in enumerate(row_state.T):
        of_the_row = slice(*kept_bounds[row : row + 2].tolist())
        for ids, logprob in ((scored[row], logprobs[row]), (kept[of_the_row], kept_logits[of_the_row] - peak + offset)):
            here = (ids >= 0) & (ids < out.shape[1])
            dense = -logprob.exp() * (by_all + by_entropy * (logprob + entropy))
            out[row, ids[here]] = (dense[here] + terms[row, ids[here]]).to(out.dtype)


def swiglu(x_ptr, w_ptr, out_ptr, CLAMP, WEIGHTED, **_):
    assert not CLAMP
    gate, up = x_ptr.float().chunk(2, -1)
    out_ptr.copy_(gate * gate.sigmoid() * up * (w_ptr[:, None] if WEIGHTED else 1))


def swiglu_backward(grad_ptr, x_ptr, dx_ptr, CLAMP, w_ptr=None, dw_ptr=None, WEIGHTED=True, **_):
    assert not CLAMP
    grad, (gate, up) = grad_ptr.float(), x_ptr.float().chunk(2, -1)
    sigmoid = gate.sigmoid()
    if WEIGHTED and w_ptr is not None:
        dw_ptr.copy_((grad * gate * sigmoid * up).sum(-1))
        grad = grad * w_ptr[:, None]
    dx_ptr.copy_(torch.cat([grad * sigmoid * (1 + gate * (1 - sigmoid)) * up, grad * gate * sigmoid], -1))


def scaled(x, weight, eps, zero_centred):
    return x if weight is None else x * x.square().mean(-1, keepdim=True).add(eps).rsqrt() * (weight + zero_centred)


def gradients(function, upstream, *inputs):
    leaves = [x.float().detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        out = function(*leaves)
    return torch.autograd.grad(out, leaves, upstream.float().view(out.shape))


def write_partial_sums(partial_sums, total):
    partial_sums.zero_()[0] = total


def norm(x, branch, weight, total, out, eps, ZERO_CENTRED, **_):
    if total is not None:
        total.copy_((x if branch is None else x + branch).view(total.shape))
    out.copy_(scaled((x if branch is None else total).float(), weight.float(), eps, ZERO_CENTRED))


def norm_backward(grad, residual_grad, total, weight, total_grad, weight_grads, eps, ZERO_CENTRED, **_):
    by_total, by_weight = gradients(lambda x, w: scaled(x, w, eps, ZERO_CENTRED), grad, total, weight)
    total_grad.copy_(by_total if residual_grad is None else by_total + residual_grad)
    write_partial_sums(weight_grads, by_weight)


def rotated(x, weight, cos, signed_sin, eps, zero_centred):
    return rotary.rotate(scaled(x, weight, eps, zero_centred).flatten(1, 2), cos.float(), signed_sin.float())


def rotate(qkv, query_weight, key_weight, cos, signed_sin, query, key, eps, ZERO_CENTRED, QUERY_SLOTS, **_):
    for x, weight, out in ((qkv[:, :, :QUERY_SLOTS], query_weight, query), (qkv[:, :, -2:-1], key_weight, key)):
        weight = None if weight is None else weight.float()
        out.copy_(rotated(x.float(), weight, cos, signed_sin, eps, ZERO_CENTRED))


def rotate_backward(qkv, cos, signed_sin, qkv_grad, value_grad, eps, ZERO_CENTRED, QUERY_SLOTS, **by_name):
    for name, own in (("query", slice(QUERY_SLOTS)), ("key", slice(-2, -1))):
        weight, x_grad = by_name[f"{name}_weight"], qkv_grad[:, :, own]
        inputs = [torch.zeros(x_grad.shape)] if weight is None else [qkv[:, :, own], weight]
        upstream = by_name[f"{name}_grad"]
        grads = gradients(lambda x, w=None: rotated(x, w, cos, signed_sin, eps, ZERO_CENTRED), upstream, *inputs)
        x_grad.copy_(grads[0])
        if weight is not None:
            write_partial_sums(by_name[f"{name}_weight_grads"], grads[1])
    qkv_grad[:, :, -1] = value_grad


def merge(out, log_sums, further_out, further_log_sums, rows, **_):
    passes.merge(Attended(out, log_sums), Attended(further_out, further_log_sums), rows)


def spread(x, places, out, rows, **_):
    for column in places.T:
        out[column[column < rows]] = x[column < rows]


def collect(x, places, out, rows, **_):
    out.copy_(torch.where(places[..., None] < rows, x[places.clamp(max=rows - 1)].float(), 0).sum(1))


def inside_an_operator(**_):
    """torch launches this kernel from an operator, whose own result is computed on the CPU afterwards."""


OURS = "megatron_rl.kernels"
SWIGLU = "megatron.core.fusions.fused_swiglu_triton"
TRITON_TWINS = {
    f"{OURS}.rows_triton.statistics_kernel": head_statistics,
    f"{OURS}.rows_triton.gradient_kernel": head_gradient,
    f"{OURS}.sets_triton.gather_kernel": gather_sets,
    f"{OURS}.sets_triton.gradient_kernel": rewrite_set_gradient,
    f"{OURS}.layers.norm_triton.norm_kernel": norm,
    f"{OURS}.layers.norm_triton.norm_backward_kernel": norm_backward,
    f"{OURS}.layers.qkv_triton.rotate_kernel": rotate,
    f"{OURS}.layers.qkv_triton.rotate_backward_kernel": rotate_backward,
    f"{OURS}.attention.merge_triton.merge_kernel": merge,
    f"{OURS}.layers.placement_triton.spread_kernel": spread,
    f"{OURS}.layers.placement_triton.collect_kernel": collect,
    f"{SWIGLU}._fwd_kernel": swiglu,
    f"{SWIGLU}._fwd_kernel_mr": swiglu,
    f"{SWIGLU}._bwd_kernel": swiglu_backward,
    f"{SWIGLU}._bwd_kernel_mr": swiglu_backward,
    f"{SWIGLU}._weighted_bwd_kernel": swiglu_backward,
    "torch._native.ops.bmm_outer_product.triton_kernels._bmm_outer_product_kernel": inside_an_operator,
}
