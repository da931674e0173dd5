"""The head's work on token sets as Triton kernels. One program takes one row, and touches only the ids of its sets."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.token_sets import ChunkSets, SetGradient

TILE = 32
WARPS = 2
# With these left general, one compiled form serves sets of every size.
SIZES = ["rows", "count"]


@triton.jit(do_not_specialize=SIZES)
def gather_kernel(
    logits: tl.tensor,
    scored: tl.tensor,
    kept: tl.tensor,
    kept_bounds: tl.tensor,
    kept_logits: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    count: tl.int32,
    width: tl.int32,
    stride: tl.int32,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    for start in range(0, count, TILE):
        place = start + tl.arange(0, TILE)
        column = tl.load(scored + row * count + place, mask=place < count, other=-1)
        z = tl.load(logits + column, mask=(column >= 0) & (column < width), other=0.0).to(tl.float32)
        tl.store(out + (1 + place) * rows + row, z, mask=place < count)

    end = tl.load(kept_bounds + row + 1).to(tl.int32)
    peak = -1e30
    mass = 0.0
    for start in range(tl.load(kept_bounds + row).to(tl.int32), end, TILE):
        place = start + tl.arange(0, TILE)
        column = tl.load(kept + place, mask=place < end, other=-1)
        here = (column >= 0) & (column < width)
        z = tl.where(here, tl.load(logits + column, mask=here, other=0.0).to(tl.float32), -1e30)
        tl.store(kept_logits + place, z, mask=place < end)
        new_peak = tl.maximum(peak, tl.max(z, 0))
        mass = tl.exp(peak - new_peak) * mass + tl.sum(tl.exp(z - new_peak), 0)
        peak = new_peak
    tl.store(out + row, peak + tl.log(tl.maximum(mass, 1.0)))


@triton.jit
def _sum_for(
    column: tl.tensor, ids: tl.tensor, values: tl.tensor, start: tl.int32, end: tl.int32, TILE: tl.constexpr
) -> tl.tensor:
    """For each column, the sum of the values from `start` to `end` whose id it is."""
    total = tl.zeros([TILE], tl.float32)
    for first in range(start, end, TILE):
        place = first + tl.arange(0, TILE)
        other = tl.load(ids + place, mask=place < end, other=-1)
        value = tl.load(values + place, mask=place < end, other=0.0)
        total += tl.sum(tl.where(column[:, None] == other[None, :], value[None, :], 0.0), 1)
    return total


@triton.jit(do_not_specialize=SIZES)
def gradient_kernel(
    out: tl.tensor,
    scored: tl.tensor,
    kept: tl.tensor,
    kept_bounds: tl.tensor,
    kept_logits: tl.tensor,
    row_state: tl.tensor,
    logprobs: tl.tensor,
    by_logprobs: tl.tensor,
    kept_mass: tl.tensor,
    by_kept_mass: tl.tensor,
    rows: tl.int32,
    count: tl.int32,
    width: tl.int32,
    stride: tl.int32,
    TILE: tl.constexpr,
) -> None:
    """Writes each id's whole gradient anew. Its terms nearly cancel, so they must meet before they are rounded."""
    row = tl.program_id(0)
    out += row.to(tl.int64) * stride
    peak = tl.load(row_state + row)
    offset = tl.load(row_state + rows + row)
    entropy = tl.load(row_state + 2 * rows + row)
    by_all = tl.load(row_state + 3 * rows + row)
    by_entropy = tl.load(row_state + 4 * rows + row)
    scored_start = row * count
    scored_end = scored_start + count

    # An id that is scored twice is written twice, with the same value.
    for start in range(scored_start, scored_end, TILE):
        place = start + tl.arange(0, TILE)
        column = tl.load(scored + place, mask=place < scored_end, other=-1)
        logprob = tl.load(logprobs + place, mask=place < scored_end, other=0.0)
        grad = _sum_for(column, scored, by_logprobs, scored_start, scored_end, TILE)
        grad -= tl.exp(logprob) * (by_all + by_entropy * (logprob + entropy))
        tl.store(out + column, grad.to(out.dtype.element_ty), mask=(column >= 0) & (column < width))

    tl.debug_barrier()  # for an id that is both scored and kept, the next value must be the one that stays
    mass = tl.load(kept_mass + row)
    by_mass = tl.load(by_kept_mass + row)
    end = tl.load(kept_bounds + row + 1).to(tl.int32)
    for start in range(tl.load(kept_bounds + row).to(tl.int32), end, TILE):
        place = start + tl.arange(0, TILE)
        column = tl.load(kept + place, mask=place < end, other=-1)
        logprob = tl.load(kept_logits + place, mask=place < end, other=-1e30) - peak + offset
        grad = _sum_for(column, scored, by_logprobs, scored_start, scored_end, TILE)
        grad += by_mass * tl.exp(logprob - mass)
        grad -= tl.exp(logprob) * (by_all + by_entropy * (logprob + entropy))
        tl.store(out + column, grad.to(out.dtype.element_ty), mask=(column >= 0) & (column < width))


def gather(logits: Tensor, sets: ChunkSets) -> Tensor:
    rows, count = sets.scored.shape
    out = logits.new_empty(1 + count, rows, dtype=torch.float32)
    sizes = (rows, count, logits.shape[1], logits.stride(0))
    gather_kernel[(rows,)](logits, *_tensors(sets), out, *sizes, TILE=TILE, num_warps=WARPS)
    return out


def rewrite_gradient(out: Tensor, row_state: Tensor, of_sets: SetGradient) -> None:
    """`out` holds the dense term."""
    _, *values = of_sets
    rows, count = of_sets.logprobs.shape
    sizes = (rows, count, out.shape[1], out.stride(0))
    gradient_kernel[(rows,)](out, *_tensors(of_sets.sets), row_state, *values, *sizes, TILE=TILE, num_warps=WARPS)


def _tensors(sets: ChunkSets) -> tuple[Tensor, ...]:
    return sets.scored, sets.kept, sets.kept_bounds, sets.kept_logits
