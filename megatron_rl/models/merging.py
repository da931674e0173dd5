"""Adds an adapter to a matrix, so that even an update far below bfloat16's resolution is kept.

Rounding to the nearest value would give nearly every weight its old value back. So each is rounded up with a chance
that grows with its distance from the value below, which is right on average. The chance is drawn from the weight's name
and place alone: every layout, sync and export makes the same matrix.
"""

import functools
import hashlib
import zlib

import torch
from torch import Tensor

DROPPED_BITS = 0xFFFF  # of a float32, when it becomes a bfloat16
LONGEST_SIDE = 2**19


def merged(name: str, weight: Tensor, a: Tensor, b: Tensor, scale: float, row: int = 0, column: int = 0) -> Tensor:
    """`weight` is the part of the named matrix that begins at `row` and `column`. The factors are whole."""
    rows, columns = weight.shape
    own_a = a[:, column : column + columns]
    own_b = b[row : row + rows]
    exact = torch.addmm(weight.float(), own_b.float(), own_a.float(), alpha=scale)
    if weight.dtype != torch.bfloat16:
        return exact.to(weight.dtype)
    # The sum of a row's draw and a column's is uniform, and independent for any two weights.
    for_rows, for_columns = _draws(weight.device)[:, zlib.crc32(name.encode()) % LONGEST_SIDE :]
    thresholds = for_rows[row : row + rows, None] + for_columns[column : column + columns]
    return rounded_up_by_chance(exact, thresholds)


def rounded_up_by_chance(exact: Tensor, draws: Tensor) -> Tensor:
    """To bfloat16, from float32 values and int32 draws whose low half is uniform. Overwrites both."""
    bits = exact.view(torch.int32)
    bits += draws.bitwise_and_(DROPPED_BITS)
    bits &= ~DROPPED_BITS
    return exact.to(torch.bfloat16)


@functools.cache
def _draws(device: torch.device) -> Tensor:
    """From a hash, since torch's generators may change between releases."""
    data = bytearray(hashlib.shake_128(b"megatron-rl").digest(8 * LONGEST_SIDE))
    return torch.frombuffer(data, dtype=torch.int16).view(2, -1).to(device, torch.int32)
