"""Kernels that multiply one tile over and over, for test_roofline.py to count how often. They never run."""

import triton
import triton.language as tl

TILE = tl.constexpr(64)


@triton.jit
def multiplied(x, total):
    return tl.dot(tl.load(places(x)), total.to(tl.bfloat16), total)


@triton.jit
def places(x):
    return x + tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)


@triton.jit
def square_kernel(x, depth):
    total = tl.load(places(x)).to(tl.float32)
    for _ in range(0, depth, TILE):
        total = multiplied(x, total)
    tl.store(places(x), total)


@triton.jit
def causal_kernel(x):
    total = tl.load(places(x)).to(tl.float32)
    for _ in range(tl.program_id(0) + 1):
        total = multiplied(x, total)
        if tl.program_id(1) == tl.num_programs(1) - 1:
            total = multiplied(x, total)
    tl.store(places(x), total)


@triton.jit
def sequences_kernel(x, ends):
    total = tl.load(places(x)).to(tl.float32)
    length = tl.load(ends + tl.program_id(0) + 1) - tl.load(ends + tl.program_id(0))
    for _ in range(tl.cdiv(length, TILE)):
        total = multiplied(x, total)
    tl.store(places(x), total)


@triton.jit
def unending_kernel(x):
    total = tl.load(places(x)).to(tl.float32)
    while tl.max(total) < 1:
        total = multiplied(x, total)
    tl.store(places(x), total)
