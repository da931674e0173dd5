"""`split_heads` of qkv.py as Triton kernels, which read and write their slots of the projection in place.

A row of a tile is one head of one token. Rotation mixes each column with a partner, half the rotary size away.
One launch takes both the queries and the keys, and each of its programs takes one of the two.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.launcher import SUMMING_PROGRAMS, Launcher, tile
from megatron_rl.kernels.layers.norm_triton import inverse_rms, load_gain, norm_gradients
from megatron_rl.kernels.layers.operands import HeadNorms, Heads, Norm, slots
from megatron_rl.kernels.layers.rotary import RotaryTable
from megatron_rl.runtime.rounding import divide_up

NO_NORM = Norm(None, 0.0, False)  # type: ignore[arg-type]


@triton.jit
def tile_columns(
    ROTARY: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns and their partners. As whole tiles, so that a weight is loaded straight into the rows' layout."""
    column = tl.arange(0, BLOCK)
    partner = tl.where(column < ROTARY, (column + ROTARY // 2) % ROTARY, column)
    partner = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN)  # which lets the compiler load several at once
    return tl.broadcast_to(column[None, :], [ROWS, BLOCK]), tl.broadcast_to(partner[None, :], [ROWS, BLOCK])


@triton.jit
def load_turn(
    cos: tl.tensor, signed_sin: tl.tensor, token: tl.tensor, column: tl.tensor, mask: tl.tensor, ROTARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    place = token * ROTARY + column
    turns = mask & (column < ROTARY)
    by_self = tl.load(cos + place, mask=turns, other=1.0).to(tl.float32)
    return by_self, tl.load(signed_sin + place, mask=turns, other=0.0).to(tl.float32)


@triton.jit
def rotate_tile(
    number: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    signed_sin: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    ZERO_CENTRED: tl.constexpr,
    HEADS: tl.constexpr,
    OWN_SLOTS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROTARY: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = number.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, partner = tile_columns(ROTARY, RUN, ROWS, BLOCK)
    slot = row // OWN_SLOTS * SLOTS + row % OWN_SLOTS
    mask = (row < rows) & (column < WIDTH)
    of_self = tl.load(x + slot * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
    other = tl.load(x + slot * WIDTH + partner, mask=mask, other=0.0).to(tl.float32)
    if weight is not None:
        scale = inverse_rms(of_self, eps, WIDTH)
        of_self *= scale * load_gain(weight, column, WIDTH, ZERO_CENTRED)
        other *= scale * load_gain(weight, partner, WIDTH, ZERO_CENTRED)
    by_self, by_partner = load_turn(cos, signed_sin, row // HEADS, column, mask, ROTARY)
    tl.store(out + row * WIDTH + column, of_self * by_self + other * by_partner, mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def rotate_kernel(
    qkv: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos: tl.tensor,
    signed_sin: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    tokens: tl.int32,
    eps: tl.float32,
    ZERO_CENTRED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    QUERY_SLOTS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROTARY: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # fmt: off
    query_rows = tokens * KEY_HEADS * QUERY_SLOTS
    query_tiles = (query_rows + ROWS - 1) // ROWS
    if tl.program_id(0) < query_tiles:
        rotate_tile(
            tl.program_id(0), qkv, query_weight, cos, signed_sin, query, query_rows, eps,
            ZERO_CENTRED, KEY_HEADS * QUERY_SLOTS, QUERY_SLOTS, SLOTS, ROTARY, RUN, WIDTH, ROWS, BLOCK,
        )
    else:
        rotate_tile(
            tl.program_id(0) - query_tiles, qkv + (SLOTS - 2) * WIDTH, key_weight, cos, signed_sin, key,
            tokens * KEY_HEADS, eps, ZERO_CENTRED, KEY_HEADS, 1, SLOTS, ROTARY, RUN, WIDTH, ROWS, BLOCK,
        )
    # fmt: on


@triton.jit
def unrotate_tiles(
    grad: tl.tensor,
    value_grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    signed_sin: tl.tensor,
    x_grad: tl.tensor,
    weight_grads: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    ZERO_CENTRED: tl.constexpr,
    HEADS: tl.constexpr,
    OWN_SLOTS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROTARY: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column, partner = tile_columns(ROTARY, RUN, ROWS, BLOCK)
    weight_grad = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        slot = row // OWN_SLOTS * SLOTS + row % OWN_SLOTS
        mask = (row < rows) & (column < WIDTH)
        of_self = tl.load(grad + row * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
        other = tl.load(grad + row * WIDTH + partner, mask=mask, other=0.0).to(tl.float32)
        by_self, by_partner = load_turn(cos, signed_sin, row // HEADS, column, mask, ROTARY)
        result = of_self * by_self - other * by_partner
        if weight is not None:
            values = tl.load(x + slot * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
            result, by_row = norm_gradients(result, values, load_gain(weight, column, WIDTH, ZERO_CENTRED), eps, WIDTH)
            weight_grad += by_row
        tl.store(x_grad + slot * WIDTH + column, result, mask=mask)
        if value_grad is not None:  # a value's slot follows its key's
            of_value = tl.load(value_grad + row * WIDTH + column, mask=mask)
            tl.store(x_grad + (slot + 1) * WIDTH + column, of_value, mask=mask)
    if weight is not None:
        columns = tl.arange(0, BLOCK)
        tl.store(weight_grads + tl.program_id(0) * WIDTH + columns, tl.sum(weight_grad, 0), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def rotate_backward_kernel(
    query_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    qkv: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos: tl.tensor,
    signed_sin: tl.tensor,
    qkv_grad: tl.tensor,
    query_weight_grads: tl.tensor,
    key_weight_grads: tl.tensor,
    tokens: tl.int32,
    eps: tl.float32,
    ZERO_CENTRED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    QUERY_SLOTS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROTARY: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # fmt: off
    if tl.program_id(1) == 0:
        unrotate_tiles(
            query_grad, None, qkv, query_weight, cos, signed_sin, qkv_grad, query_weight_grads,
            tokens * KEY_HEADS * QUERY_SLOTS, eps,
            ZERO_CENTRED, KEY_HEADS * QUERY_SLOTS, QUERY_SLOTS, SLOTS, ROTARY, RUN, WIDTH, ROWS, BLOCK,
        )
    else:
        first_key: tl.constexpr = (SLOTS - 2) * WIDTH
        unrotate_tiles(
            key_grad, value_grad, None if qkv is None else qkv + first_key, key_weight, cos, signed_sin,
            qkv_grad + first_key, key_weight_grads, tokens * KEY_HEADS, eps,
            ZERO_CENTRED, KEY_HEADS, 1, SLOTS, ROTARY, RUN, WIDTH, ROWS, BLOCK,
        )
    # fmt: on


def forward(qkv: Tensor, gated: bool, norms: HeadNorms, rotary: RotaryTable) -> Heads:
    """`qkv` is contiguous. The backward pass needs it again only if there are norms."""
    tokens, key_heads, all_slots, width = qkv.shape
    query_norm, key_norm = norms or (NO_NORM, NO_NORM)
    launch, _ = _launchers(key_heads, all_slots, width, gated, rotary[0].shape[-1], query_norm.zero_centred)
    heads = key_heads * launch.constants["QUERY_SLOTS"]
    query = qkv.new_empty((tokens, heads, width))
    key = qkv.new_empty((tokens, key_heads, width))
    rows = launch.constants["ROWS"]
    tiles = divide_up(tokens * heads, rows) + divide_up(tokens * key_heads, rows)
    launch((tiles, 1, 1), qkv, query_norm.weight, key_norm.weight, *rotary, query, key, tokens, query_norm.eps)
    value = qkv.select(2, -1)
    value = value if norms else value.contiguous()  # or the view would keep all of the projection alive
    return Heads(query, key, value, slots(qkv, gated)[1].flatten(1, 2) if gated else None)


def backward(
    grads: Heads, qkv: Tensor | None, shape: Sequence[int], norms: HeadNorms, rotary: RotaryTable
) -> tuple[Tensor, list[Tensor]]:
    """The gradient of the projection, which has this shape, and for each norm, rows that sum to its weight's."""
    tokens, key_heads, all_slots, width = shape
    gated = grads.gate is not None
    query_norm, key_norm = norms or (NO_NORM, NO_NORM)
    _, launch = _launchers(key_heads, all_slots, width, gated, rotary[0].shape[-1], query_norm.zero_centred)
    programs = min(divide_up(tokens * grads.query.shape[1], launch.constants["ROWS"]), SUMMING_PROGRAMS)
    qkv_grad = grads.query.new_empty(shape)
    weight_grads = [qkv_grad.new_empty((programs, width), dtype=torch.float32) for _ in norms or ()]
    inputs = (*[grad.contiguous() for grad in grads[:3]], qkv, query_norm.weight, key_norm.weight, *rotary)
    launch((programs, 2, 1), *inputs, qkv_grad, *(weight_grads or (None, None)), tokens, query_norm.eps)
    if grads.gate is not None:
        gate_grad = slots(qkv_grad, gated)[1]
        gate_grad.copy_(grads.gate.reshape(gate_grad.shape))
    return qkv_grad, weight_grads


@functools.cache
def _launchers(
    key_heads: int, all_slots: int, width: int, gated: bool, rotary_size: int, zero_centred: bool
) -> tuple[Launcher, Launcher]:
    constants = {"KEY_HEADS": key_heads, "QUERY_SLOTS": (all_slots - 2) // (1 + gated), "SLOTS": all_slots}
    constants |= {"ROTARY": rotary_size, "RUN": math.gcd(rotary_size // 2, width, 8), "ZERO_CENTRED": zero_centred}
    constants |= tile(width)
    return Launcher(rotate_kernel, **constants), Launcher(rotate_backward_kernel, **constants)


def split_heads(qkv: Tensor, gated: bool, norms: HeadNorms, rotary: RotaryTable) -> Heads:
    weights = [norm.weight for norm in norms or ()]
    return Heads(*_SplitHeads.apply(qkv.contiguous(), gated, norms, rotary, *weights))


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, gated: bool, norms: HeadNorms, rotary: RotaryTable, *_weights: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.settings = (qkv.shape, norms, rotary)
        ctx.save_for_backward(qkv if norms else None)
        return tuple(forward(qkv, gated, norms, rotary))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        qkv_grad, weight_grads = backward(Heads(*grads), ctx.saved_tensors[0], *ctx.settings)
        return qkv_grad, None, None, None, *(rows.sum(0) for rows in weight_grads)
