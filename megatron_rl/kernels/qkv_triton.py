"""`split_heads` of qkv.py as Triton kernels, which read and write their slots of the projection in place.

A row of a tile is one head of one token. Rotation mixes each column with a partner, half the rotary size away.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.norm import Norm
from megatron_rl.kernels.norm_triton import inverse_rms, load_gain, norm_gradients
from megatron_rl.kernels.qkv import Heads, slots
from megatron_rl.kernels.rotary import RotaryTable
from megatron_rl.kernels.tiles import SUMMING_PROGRAMS, tile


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
    place, turns = token * ROTARY + column, mask & (column < ROTARY)
    by_self = tl.load(cos + place, mask=turns, other=1.0).to(tl.float32)
    return by_self, tl.load(signed_sin + place, mask=turns, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def rotate_kernel(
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
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, partner = tile_columns(ROTARY, RUN, ROWS, BLOCK)
    slot, mask = row // OWN_SLOTS * SLOTS + row % OWN_SLOTS, (row < rows) & (column < WIDTH)
    own = tl.load(x + slot * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
    other = tl.load(x + slot * WIDTH + partner, mask=mask, other=0.0).to(tl.float32)
    if weight is not None:
        scale = inverse_rms(own, eps, WIDTH)
        own *= scale * load_gain(weight, column, WIDTH, ZERO_CENTRED)
        other *= scale * load_gain(weight, partner, WIDTH, ZERO_CENTRED)
    by_self, by_partner = load_turn(cos, signed_sin, row // HEADS, column, mask, ROTARY)
    tl.store(out + row * WIDTH + column, own * by_self + other * by_partner, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def rotate_backward_kernel(
    grad: tl.tensor,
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
        slot, mask = row // OWN_SLOTS * SLOTS + row % OWN_SLOTS, (row < rows) & (column < WIDTH)
        own = tl.load(grad + row * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
        other = tl.load(grad + row * WIDTH + partner, mask=mask, other=0.0).to(tl.float32)
        by_self, by_partner = load_turn(cos, signed_sin, row // HEADS, column, mask, ROTARY)
        result = own * by_self - other * by_partner
        if weight is not None:
            values = tl.load(x + slot * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
            result, by_row = norm_gradients(result, values, load_gain(weight, column, WIDTH, ZERO_CENTRED), eps, WIDTH)
            weight_grad += by_row
        tl.store(x_grad + slot * WIDTH + column, result, mask=mask)
    if weight is not None:
        columns = tl.arange(0, BLOCK)
        tl.store(weight_grads + tl.program_id(0) * WIDTH + columns, tl.sum(weight_grad, 0), mask=columns < WIDTH)


def split_heads(qkv: Tensor, gated: bool, norms: tuple[Norm, Norm] | None, rotary: RotaryTable) -> Heads:
    weights = [norm.weight for norm in norms] if norms else [None, None]
    eps, zero_centred = norms[0][1:] if norms else (0.0, False)
    query, key, value, gate = _SplitHeads.apply(qkv.contiguous(), *weights, gated, rotary, eps, zero_centred)
    return Heads(query, key, value, gate if gated else None)


def _shape_settings(x: Tensor, all_slots: int, rotary: RotaryTable) -> dict[str, int]:
    """For a view of some slots."""
    (tokens, key_heads, own_slots, width), rotary_size = x.shape, rotary[0].shape[-1]
    heads = {"HEADS": key_heads * own_slots, "OWN_SLOTS": own_slots, "SLOTS": all_slots}
    turns = {"ROTARY": rotary_size, "RUN": math.gcd(rotary_size // 2, width, 8)}
    return {"rows": tokens * key_heads * own_slots, **heads, **turns, **tile(width)}


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        query_weight: Tensor | None,
        key_weight: Tensor | None,
        gated: bool,
        rotary: RotaryTable,
        eps: float,
        zero_centred: bool,
    ) -> tuple[Tensor, ...]:
        query, gate, key, value = slots(qkv, gated)
        ctx.shape, ctx.gated, ctx.rotary, ctx.norm = (
            qkv.shape,
            gated,
            rotary,
            {"eps": eps, "ZERO_CENTRED": zero_centred},
        )
        rotated = []
        for x, weight in ((query, query_weight), (key, key_weight)):
            sizes, out = _shape_settings(x, qkv.shape[2], rotary), x.new_empty(x.shape)
            rotate_kernel[(triton.cdiv(sizes["rows"], sizes["ROWS"]),)](x, weight, *rotary, out, **ctx.norm, **sizes)
            rotated.append(out.flatten(1, 2))
        # Only the norms need the projection again. Without them, a view of the values would keep all of it alive.
        has_norms = query_weight is not None
        ctx.save_for_backward(qkv if has_norms else None, query_weight, key_weight)
        return *rotated, (value if has_norms else value.contiguous()).squeeze(2), gate.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, query_weight, key_weight = ctx.saved_tensors
        qkv_grad = grads[0].new_empty(ctx.shape)
        query_grad, gate_grad, key_grad, value_grad = slots(qkv_grad, ctx.gated)
        query, _, key, _ = [None] * 4 if qkv is None else slots(qkv, ctx.gated)

        def unrotate(grad: Tensor, x: Tensor | None, weight: Tensor | None, x_grad: Tensor) -> Tensor | None:
            """Fills `x_grad`, and returns the weight's gradient."""
            sizes = _shape_settings(x_grad, ctx.shape[2], ctx.rotary)
            programs = min(triton.cdiv(sizes["rows"], sizes["ROWS"]), SUMMING_PROGRAMS)
            sums = None if weight is None else weight.new_empty(programs, len(weight), dtype=torch.float32)
            tensors = (grad.contiguous(), x, weight, *ctx.rotary, x_grad, sums)
            rotate_backward_kernel[(programs,)](*tensors, **ctx.norm, **sizes)
            return None if sums is None else sums.sum(0)

        weight_grads = (
            unrotate(grads[0], query, query_weight, query_grad),
            unrotate(grads[1], key, key_weight, key_grad),
        )
        value_grad.copy_(grads[2].unsqueeze(2))
        if ctx.gated:
            gate_grad.copy_(grads[3].reshape(gate_grad.shape))
        return qkv_grad, *weight_grads, None, None, None, None
