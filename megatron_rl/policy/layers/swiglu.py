"""SwiGLU with Megatron's Triton kernels on CUDA. Megatron's own MLP calls the same ones."""

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl, weighted_bias_swiglu_impl
from torch import Tensor

from megatron_rl.kernels import choices
from megatron_rl.kernels.checks.comparison import LIMITS, check_against_cpu, require_agreement
from megatron_rl.kernels.launcher import Launcher
from megatron_rl.runtime.rounding import divide_up

# Triton compiles these kernels once for each of three classes of row counts: 1, multiples of 16, and the rest.
ROW_COUNTS = (1, 16, 17)


def weighted_swiglu(gate_and_up: Tensor, weights: Tensor) -> Tensor:
    """`weights` has a float32 for each row."""
    if choices.takes("swiglu", gate_and_up) and len(gate_and_up):
        return weighted_bias_swiglu_impl(gate_and_up, None, weights[:, None])
    return (_plain_swiglu(gate_and_up) * weights[:, None]).to(gate_and_up.dtype)


class SwiGLU:
    """For direct.py: Megatron's two kernels for contiguous rows of one width, without its autograd function."""

    def __init__(self, width: int) -> None:
        from megatron.core.fusions.fused_swiglu_triton import _bwd_kernel, _config, _fwd_kernel

        block, warps = _config(width)
        fixed = {"n_cols": width, "x_row_stride": 2 * width, "clamp": 0.0, "CLAMP": False}
        fixed |= {"BLOCK": block, "num_warps": warps}
        self.weights: list[Tensor] = []
        self.width = width
        self.blocks = divide_up(width, block)
        self.launch = Launcher(_fwd_kernel, out_row_stride=width, WEIGHTED=False, **fixed)
        strides = {"grad_row_stride": width, "dx_row_stride": 2 * width}
        self.launch_backward = Launcher(_bwd_kernel, **strides, INCL=False, **fixed)

    def forward(self, gate_and_up: Tensor, _inputs: object = None) -> tuple[Tensor, Tensor]:
        rows = gate_and_up.shape[0]
        out = gate_and_up.new_empty((rows, self.width))
        unused_weights = gate_and_up
        self.launch((rows, self.blocks, 1), gate_and_up, unused_weights, out)
        return out, gate_and_up

    def backward(self, grad: Tensor, gate_and_up: Tensor, _inputs: object = None) -> Tensor:
        out = torch.empty_like(gate_and_up)
        self.launch_backward((grad.shape[0], self.blocks, 1), grad, gate_and_up, out)
        return out


def _swiglu(gate_and_up: Tensor) -> Tensor:
    return bias_swiglu_impl(gate_and_up, None) if gate_and_up.is_cuda else _plain_swiglu(gate_and_up)


def _plain_swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up


def check_swiglu(device: torch.device, dtype: torch.dtype, width: int, weighted: bool) -> None:
    """Also compiles every variant that a run can need."""
    for rows in ROW_COUNTS:
        if weighted:
            check_against_cpu(lambda x, w: [weighted_swiglu(x, w.float())], [(rows, 2 * width), (rows,)], device, dtype)
        else:
            check_against_cpu(lambda x: [_swiglu(x)], [(rows, 2 * width)], device, dtype)
    if not weighted:
        _check_without_autograd(device, dtype, width)


def _check_without_autograd(device: torch.device, dtype: torch.dtype, width: int) -> None:
    generator = torch.Generator().manual_seed(0)
    kernels = SwiGLU(width)
    x, grad = (torch.randn(ROW_COUNTS[-1], size, generator=generator).to(dtype) for size in (2 * width, width))
    actual = (kernels.forward(x.to(device))[0], kernels.backward(grad.to(device), x.to(device)))
    require_agreement(actual, torch.autograd.functional.vjp(_plain_swiglu, x.float(), grad.float()), LIMITS[dtype])
