"""CPU twins of the Triton kernels that a trainer launches. Each takes its kernel's arguments by name.

A kernel is still compiled for sm_90 and launched. One with no twin is an error, since its results would stay unwritten.
"""

import torch

from megatron_rl.kernels import rows_torch


def head_statistics(logits, columns, out, **_):
    out.copy_(rows_torch.statistics(logits.to(torch.float32, copy=True), columns, entropy_grad=True))


def head_gradient(logits, out, columns, row_state, **_):
    peak = row_state[0, :, None]
    rows_torch.gradient(logits.float() - peak, out, columns, row_state, entropy_grad=True)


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


def embedding_sort(ids_ptr, sorted_ids_ptr, positions_ptr, **_):
    ids, positions = ids_ptr.flatten().sort()
    sorted_ids_ptr.copy_(ids)
    positions_ptr.copy_(positions)


def embedding_sums(sorted_ids_ptr, positions_ptr, grad_ptr, main_grad_ptr, **_):
    main_grad_ptr.index_add_(0, sorted_ids_ptr, grad_ptr[positions_ptr].to(main_grad_ptr.dtype))


def embedding_long_sums(**_):
    """`embedding_sums` has already added the rows that Megatron leaves to this kernel."""


def inside_an_operator(**_):
    """torch launches this kernel from an operator, whose own result is computed on the CPU afterwards."""


HEAD = "megatron_rl.kernels.rows_triton"
SWIGLU = "megatron.core.fusions.fused_swiglu_triton"
EMBEDDING = "megatron.core.fusions.fused_embedding_wgrad"
TRITON_TWINS = {
    f"{HEAD}.statistics_kernel": head_statistics,
    f"{HEAD}.gradient_kernel": head_gradient,
    f"{SWIGLU}._fwd_kernel": swiglu,
    f"{SWIGLU}._fwd_kernel_mr": swiglu,
    f"{SWIGLU}._bwd_kernel": swiglu_backward,
    f"{SWIGLU}._bwd_kernel_mr": swiglu_backward,
    f"{SWIGLU}._weighted_bwd_kernel": swiglu_backward,
    f"{EMBEDDING}._sort_tokens_kernel": embedding_sort,
    f"{EMBEDDING}._partial_sums_kernel": embedding_sums,
    f"{EMBEDDING}._long_run_sums_kernel": embedding_long_sums,
    "torch._native.ops.bmm_outer_product.triton_kernels._bmm_outer_product_kernel": inside_an_operator,
}
