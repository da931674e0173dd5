"""The two moves of placement.py as Triton kernels. A program takes one token, so neither needs atomics."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.launcher import Launcher
from megatron_rl.runtime.rounding import divide_up

BLOCK = 2048


@triton.jit(do_not_specialize=["rows"])
def spread_kernel(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * WIDTH + column, mask=column < WIDTH)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places + token * CHOICES + choice).to(tl.int64)
        tl.store(out + place * WIDTH + column, values, mask=column < tl.where(place < rows, WIDTH, 0))


@triton.jit(do_not_specialize=["rows"])
def collect_kernel(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places + token * CHOICES + choice).to(tl.int64)
        row = tl.load(x + place * WIDTH + column, mask=column < tl.where(place < rows, WIDTH, 0), other=0.0)
        total += row.to(tl.float32)
    tl.store(out + token * WIDTH + column, total, mask=column < WIDTH)


def spread(x: Tensor, places: Tensor, rows: int) -> Tensor:
    return _launch(spread_kernel, x, places, x.new_empty(rows, x.shape[1]), rows)


def collect(x: Tensor, places: Tensor) -> Tensor:
    return _launch(collect_kernel, x, places, x.new_empty(len(places), x.shape[1]), len(x))


def _launch(kernel: Any, x: Tensor, places: Tensor, out: Tensor, rows: int) -> Tensor:
    tokens, choices = places.shape
    width = x.shape[1]
    if not rows:
        return out.zero_()
    launch = _launcher(kernel, choices, width)
    launch((tokens, divide_up(width, launch.constants["BLOCK"]), 1), x.contiguous(), places, out, rows)
    return out


@functools.cache
def _launcher(kernel: Any, choices: int, width: int) -> Launcher:
    return Launcher(kernel, CHOICES=choices, WIDTH=width, BLOCK=min(triton.next_power_of_2(width), BLOCK))
