"""`add_and_norm` of norm.py as Triton kernels. The backward pass needs only the sum."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.launcher import SUMMING_PROGRAMS, Launcher, tile
from megatron_rl.kernels.layers.operands import Norm
from megatron_rl.runtime.rounding import divide_up


@triton.jit
def load_gain(weight: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, ZERO_CENTRED: tl.constexpr) -> tl.tensor:
    return tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0)


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def norm_gradients(
    grad: tl.tensor, x: tl.tensor, gain: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of the input, and each row's part of the weight's."""
    scale = inverse_rms(x, eps, WIDTH)
    unit = x * scale
    unit_grad = grad * gain
    return scale * (unit_grad - unit * (tl.sum(unit_grad * unit, 1) / WIDTH)[:, None]), grad * unit


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    ZERO_CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    place = row * WIDTH + column
    mask = (row < rows) & (column < WIDTH)
    values = tl.load(x + place, mask=mask, other=0.0).to(tl.float32)
    if branch is not None:  # rounded first, so that both passes see the same sum
        values += tl.load(branch + place, mask=mask, other=0.0).to(tl.float32)
        values = values.to(total.dtype.element_ty).to(tl.float32)
    if total is not None:
        tl.store(total + place, values, mask=mask)
    gain = load_gain(weight, column, WIDTH, ZERO_CENTRED)
    tl.store(out + place, values * inverse_rms(values, eps, WIDTH) * gain, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    grad: tl.tensor,
    residual_grad: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    total_grad: tl.tensor,
    weight_grads: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    ZERO_CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    column = columns[None, :]
    gain = load_gain(weight, column, WIDTH, ZERO_CENTRED)
    weight_grad = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        place = row * WIDTH + column
        mask = (row < rows) & (column < WIDTH)
        upstream = tl.load(grad + place, mask=mask, other=0.0).to(tl.float32)
        values = tl.load(total + place, mask=mask, other=0.0).to(tl.float32)
        result, by_row = norm_gradients(upstream, values, gain, eps, WIDTH)
        if residual_grad is not None:
            result += tl.load(residual_grad + place, mask=mask, other=0.0).to(tl.float32)
        tl.store(total_grad + place, result, mask=mask)
        weight_grad += by_row
    tl.store(weight_grads + tl.program_id(0) * WIDTH + columns, tl.sum(weight_grad, 0), mask=columns < WIDTH)


def forward(x: Tensor, branch: Tensor | None, norm: Norm, total: Tensor | None) -> Tensor:
    """Returns the norm, and writes the sum into `total`. With no branch that is a copy, which may be left out."""
    width = x.shape[-1]
    rows = x.numel() // width
    launch, _ = _launchers(width, norm.zero_centred)
    out = torch.empty_like(x)
    launch((divide_up(rows, launch.constants["ROWS"]), 1, 1), x, branch, norm.weight, total, out, rows, norm.eps)
    return out


def backward(grad: Tensor, residual_grad: Tensor | None, total: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The gradient of the sum, and rows in float32 that sum to that of the weight."""
    width = total.shape[-1]
    rows = total.numel() // width
    _, launch = _launchers(width, norm.zero_centred)
    programs = min(divide_up(rows, launch.constants["ROWS"]), SUMMING_PROGRAMS)
    total_grad = torch.empty_like(total)
    weight_grads = total.new_empty((programs, width), dtype=torch.float32)
    launch((programs, 1, 1), grad, residual_grad, total, norm.weight, total_grad, weight_grads, rows, norm.eps)
    return total_grad, weight_grads


@functools.cache
def _launchers(width: int, zero_centred: bool) -> tuple[Launcher, Launcher]:
    constants = {"ZERO_CENTRED": zero_centred, **tile(width)}
    return Launcher(norm_kernel, **constants), Launcher(norm_backward_kernel, **constants)


def add_and_norm(x: Tensor, branch: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    return _AddAndNorm.apply(x.contiguous(), None if branch is None else branch.contiguous(), norm.weight, norm)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, _weight: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        written = None if branch is None else torch.empty_like(x)
        out = forward(x, branch, norm, written)
        total = x if written is None else written
        ctx.norm = norm
        ctx.save_for_backward(total)
        ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (total,) = ctx.saved_tensors
        residual_grad = None if residual_grad is None else residual_grad.contiguous()
        total_grad, weight_grads = backward(grad.contiguous(), residual_grad, total, ctx.norm)
        return total_grad, total_grad if ctx.needs_input_grad[1] else None, weight_grads.sum(0), None
