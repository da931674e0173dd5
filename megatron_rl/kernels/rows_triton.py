"""The functions of rows_torch.py as Triton kernels. They leave the logits as they are until the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels import sets_triton
from megatron_rl.kernels.token_sets import SetGradient

BLOCK = 4096
WARPS = 8

gather = sets_triton.gather


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["columns"])
def statistics_kernel(
    logits: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    stride: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride  # rows × vocabulary passes 2**31
    peak = -1e30
    mass = 0.0
    moment = 0.0
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = tl.load(logits + column, mask=column < width, other=0.0).to(tl.float32)
        z = tl.where(column < width, z, -1e30)
        new_peak = tl.maximum(peak, tl.max(z, 0))
        rescale = tl.exp(peak - new_peak)
        exponential = tl.exp(z - new_peak)
        moment = rescale * (moment + (peak - new_peak) * mass) + tl.sum(exponential * (z - new_peak), 0)
        mass = rescale * mass + tl.sum(exponential, 0)
        peak = new_peak
    target = tl.load(columns + row)
    target_logit = tl.load(logits + target, mask=(target >= 0) & (target < width), other=0.0)
    tl.store(out + row, peak)
    tl.store(out + rows + row, mass)
    tl.store(out + 2 * rows + row, moment)
    tl.store(out + 3 * rows + row, target_logit.to(tl.float32))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["columns"])
def gradient_kernel(
    logits: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    row_state: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    stride: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = row.to(tl.int64) * stride + column
    peak = tl.load(row_state + row)
    offset = tl.load(row_state + rows + row)
    entropy = tl.load(row_state + 2 * rows + row)
    by_logprob = tl.load(row_state + 3 * rows + row)
    by_entropy = tl.load(row_state + 4 * rows + row)
    z = tl.load(logits + place, mask=column < width, other=0.0).to(tl.float32)
    logprob = tl.where(column < width, z - peak + offset, 0.0)
    grad = tl.where(column == tl.load(columns + row), by_logprob, 0.0)
    grad -= tl.exp(logprob) * (by_logprob + by_entropy * (logprob + entropy))
    tl.store(out + place, grad.to(out.dtype.element_ty), mask=column < width)


def statistics(logits: Tensor, columns: Tensor, entropy_grad: bool) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty(4, rows, dtype=torch.float32)
    statistics_kernel[(rows,)](logits, columns, out, rows, width, logits.stride(0), BLOCK=BLOCK, num_warps=WARPS)
    return out


def gradient(
    logits: Tensor, out: Tensor, columns: Tensor, row_state: Tensor, entropy_grad: bool, of_sets: SetGradient | None
) -> None:
    rows, width = logits.shape
    grid = (rows, triton.cdiv(width, BLOCK))
    gradient_kernel[grid](logits, out, columns, row_state, rows, width, logits.stride(0), BLOCK=BLOCK, num_warps=WARPS)
    if of_sets:
        sets_triton.rewrite_gradient(out, row_state, of_sets)
