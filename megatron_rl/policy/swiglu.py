"""SwiGLU with Megatron's Triton kernels on CUDA. Megatron's own MLP calls the same ones."""

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl, weighted_bias_swiglu_impl
from torch import Tensor

from megatron_rl.kernels.checks import check_against_cpu

# Triton compiles these kernels once for each of three classes of row counts: 1, multiples of 16, and the rest.
ROW_COUNTS = (1, 16, 17)


def weighted_swiglu(gate_and_up: Tensor, weights: Tensor) -> Tensor:
    """`weights` has a float32 for each row."""
    if gate_and_up.is_cuda and len(gate_and_up):
        return weighted_bias_swiglu_impl(gate_and_up, None, weights[:, None])
    return (_plain_swiglu(gate_and_up) * weights[:, None]).to(gate_and_up.dtype)


def _swiglu(gate_and_up: Tensor) -> Tensor:
    return bias_swiglu_impl(gate_and_up, None) if gate_and_up.is_cuda else _plain_swiglu(gate_and_up)


def _plain_swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up


def check_swiglu(device: torch.device, dtype: torch.dtype, width: int, weighted: bool) -> None:
    """Also compiles every variant that a run can need."""
    for rows in ROW_COUNTS:
        if weighted:
            shapes = [(rows, 2 * width), (rows,)]
            check_against_cpu("SwiGLU", lambda x, w: [weighted_swiglu(x, w.float())], shapes, device, dtype)
        else:
            check_against_cpu("SwiGLU", lambda x: [_swiglu(x)], [(rows, 2 * width)], device, dtype)
