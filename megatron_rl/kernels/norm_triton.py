"""`add_and_norm` of norm.py as Triton kernels. The backward pass needs only the sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.norm import Norm
from megatron_rl.kernels.tiles import SUMMING_PROGRAMS, tile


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
    unit, unit_grad = x * scale, grad * gain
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
    place, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + place, mask=mask, other=0.0).to(tl.float32)
    if branch is not None:  # rounded first, so that both passes see the same sum
        rounded = (values + tl.load(branch + place, mask=mask, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + place, rounded, mask=mask)
        values = rounded.to(tl.float32)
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
        place, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        upstream = tl.load(grad + place, mask=mask, other=0.0).to(tl.float32)
        values = tl.load(total + place, mask=mask, other=0.0).to(tl.float32)
        result, by_row = norm_gradients(upstream, values, gain, eps, WIDTH)
        if residual_grad is not None:
            result += tl.load(residual_grad + place, mask=mask, other=0.0).to(tl.float32)
        tl.store(total_grad + place, result, mask=mask)
        weight_grad += by_row
    tl.store(weight_grads + tl.program_id(0) * WIDTH + columns, tl.sum(weight_grad, 0), mask=columns < WIDTH)


def add_and_norm(x: Tensor, branch: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    return _AddAndNorm.apply(x.contiguous(), None if branch is None else branch.contiguous(), *norm)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, zero_centred: bool
    ) -> tuple[Tensor, Tensor]:
        rows, sizes = x.numel() // len(weight), tile(len(weight))
        written, out = None if branch is None else torch.empty_like(x), torch.empty_like(x)
        ctx.settings = {"rows": rows, "eps": eps, "ZERO_CENTRED": zero_centred, **sizes}
        norm_kernel[(triton.cdiv(rows, sizes["ROWS"]),)](x, branch, weight, written, out, **ctx.settings)
        total = x if written is None else written
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        total, weight = ctx.saved_tensors
        programs = min(triton.cdiv(ctx.settings["rows"], ctx.settings["ROWS"]), SUMMING_PROGRAMS)
        total_grad, weight_grads = torch.empty_like(total), weight.new_empty(programs, len(weight), dtype=torch.float32)
        upstream = (grad.contiguous(), None if residual_grad is None else residual_grad.contiguous())
        norm_backward_kernel[(programs,)](*upstream, total, weight, total_grad, weight_grads, **ctx.settings)
        return total_grad, total_grad if ctx.needs_input_grad[1] else None, weight_grads.sum(0), None, None
