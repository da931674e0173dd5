"""`merge` of passes.py as a Triton kernel."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.launcher import Launcher, tile
from megatron_rl.runtime.rounding import divide_up


@triton.jit(do_not_specialize=["tokens", "further_tokens"])
def merge_kernel(
    out: tl.tensor,
    log_sums: tl.tensor,
    further_out: tl.tensor,
    further_log_sums: tl.tensor,
    rows: tl.tensor,
    tokens: tl.int32,
    further_tokens: tl.int32,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)  # one head of one of the further tokens
    further_token = vector // HEADS
    head = vector % HEADS
    is_real = further_token < further_tokens
    token = tl.load(rows + further_token, mask=is_real, other=0)
    log_sum = tl.load(log_sums + head * tokens + token, mask=is_real, other=0.0)
    further_log_sum = tl.load(further_log_sums + head * further_tokens + further_token, mask=is_real, other=0.0)
    peak = tl.maximum(log_sum, further_log_sum)
    merged = peak + tl.log(tl.exp(log_sum - peak) + tl.exp(further_log_sum - peak))

    column = tl.arange(0, BLOCK)[None, :]
    mask = is_real[:, None] & (column < WIDTH)
    place = out + (token * HEADS + head)[:, None] * WIDTH + column
    old = tl.load(place, mask=mask).to(tl.float32)
    further = tl.load(further_out + vector[:, None] * WIDTH + column, mask=mask).to(tl.float32)
    tl.store(place, (old + tl.exp(further_log_sum - merged)[:, None] * (further - old)), mask=mask)
    tl.debug_barrier()  # several threads read each log-sum, and all must have done so before one overwrites it
    tl.store(log_sums + head * tokens + token, merged, mask=is_real)


def merge(out: Tensor, log_sums: Tensor, further_out: Tensor, further_log_sums: Tensor, rows: Tensor) -> None:
    assert out.is_contiguous() and log_sums.is_contiguous()
    tokens, heads, width = out.shape
    further_tokens = rows.shape[0]
    launch = _launcher(heads, width)
    grid = (divide_up(further_tokens * heads, launch.constants["ROWS"]), 1, 1)
    launch(grid, out, log_sums, further_out.contiguous(), further_log_sums.contiguous(), rows, tokens, further_tokens)


@functools.cache
def _launcher(heads: int, width: int) -> Launcher:
    return Launcher(merge_kernel, HEADS=heads, **tile(width))
