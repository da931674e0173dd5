"""Lets Megatron's linear layers and embedding add their weight gradients straight into float32 without apex."""

import functools
import types

import torch

from megatron_rl_patches import require_version


@functools.cache
def install() -> None:
    require_version("megatron-core")
    from megatron.core.fusions import fused_embedding_wgrad
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
        layers._grad_accum_fusion_available = True
    # Megatron's own takes only some numbers of tokens, and compiles again for each power of two.
    fused_embedding_wgrad.can_accumulate_embedding_wgrad = lambda *_: True
    fused_embedding_wgrad.accumulate_embedding_wgrad = _add_embedding_gradient


def _add_weight_gradient(x: torch.Tensor, grad: torch.Tensor, main_grad: torch.Tensor) -> None:
    x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    if x.dtype == main_grad.dtype:
        main_grad.addmm_(grad.T, x)
    else:
        torch.addmm(main_grad, grad.T, x, out_dtype=main_grad.dtype, out=main_grad)


def _add_embedding_gradient(ids: torch.Tensor, grad: torch.Tensor, main_grad: torch.Tensor) -> None:
    main_grad.index_add_(0, ids.flatten(), grad.flatten(0, -2).to(main_grad.dtype))
