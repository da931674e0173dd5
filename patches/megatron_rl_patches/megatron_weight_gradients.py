"""Lets Megatron's linear layers add their weight gradients straight into float32 without apex."""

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
    # The same setting turns on a Triton kernel for the embedding, which compiles again for each power of two of tokens.
    fused_embedding_wgrad.MAX_TOKENS = 0


def _add_weight_gradient(x: torch.Tensor, grad: torch.Tensor, main_grad: torch.Tensor) -> None:
    x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    if x.dtype == main_grad.dtype:
        main_grad.addmm_(grad.T, x)
    else:
        torch.addmm(main_grad, grad.T, x, out_dtype=main_grad.dtype, out=main_grad)
