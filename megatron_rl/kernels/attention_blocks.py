"""torch's attention kernels behind one pair of functions, which give and take the scores' log-sum-exp.

Queries, keys and values are [tokens, heads, head size], and the log-sum-exp is [heads, tokens].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.attention.varlen  # registers the torch_attn operators
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.upload import on_device

aten = torch.ops.aten


@dataclass
class Blocks:
    """Runs of queries that lie end to end, each of which attends to its own run of keys."""

    query_lengths: list[int]
    key_lengths: list[int]
    causal: bool  # in which case the two are the same
    device: torch.device

    @cached_property
    def sizes(self) -> tuple[Tensor, Tensor, int, int]:
        """The bounds of queries and keys, and their longest runs. cuDNN's backward pass refuses 1 for those."""
        query_bounds = self._bounds(self.query_lengths)
        key_bounds = query_bounds if self.causal else self._bounds(self.key_lengths)
        return query_bounds, key_bounds, max(2, *self.query_lengths), max(2, *self.key_lengths)

    @property
    def window(self) -> list[int]:
        return [-1, 0 if self.causal else -1]

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        ends = zip(accumulate(self.query_lengths), accumulate(self.key_lengths))
        for queries, keys, (query_end, key_end) in zip(self.query_lengths, self.key_lengths, ends):
            yield slice(query_end - queries, query_end), slice(key_end - keys, key_end)

    def _bounds(self, lengths: list[int]) -> Tensor:
        return on_device(np.array([0, *accumulate(lengths)], np.int32), self.device)


def attend_blocks(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
    if _takes_flash(query):
        # The operator behind `varlen_attn`, which would prefer cuDNN, and that builds a plan for every new shape.
        flash = torch.ops.torch_attn._varlen_attn
        return flash(query, key, value, *blocks.sizes, blocks.causal, None, blocks.window)[:2]
    out = query.new_empty(query.shape)
    log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.promote_types(query.dtype, torch.float32))
    for rows, keys in blocks:
        inputs = _one_block(query[rows], key[keys], value[keys])
        if query.is_cuda:
            own_out, own_sums = aten._scaled_dot_product_efficient_attention(*inputs, None, True, 0.0, blocks.causal)[
                :2
            ]
        else:
            own_out, own_sums = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, blocks.causal)
        out[rows], log_sums[:, rows] = own_out[0].transpose(0, 1), own_sums[0, :, : rows.stop - rows.start]
    return out, log_sums


def block_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor, blocks: Blocks
) -> list[Tensor]:
    """Given the output and log-sum-exp over all of a query's keys, these blocks' exact part of the three gradients."""
    if _takes_flash(query):
        unused_seed = torch.empty(2, dtype=torch.uint64, device=query.device)
        tensors = (grad, query, key, value, out, log_sums.contiguous())
        flash = torch.ops.torch_attn._varlen_attn_backward
        return list(flash(*tensors, *blocks.sizes, blocks.causal, unused_seed, None, blocks.window))
    grads = [x.new_empty(x.shape) for x in (query, key, value)]
    for rows, keys in blocks:
        inputs = (_heads_first(grad[rows]), *_one_block(query[rows], key[keys], value[keys]))
        backward = _efficient_gradients if query.is_cuda else _cpu_gradients
        own = backward(inputs, _heads_first(out[rows]), log_sums[None, :, rows], blocks.causal)
        for whole, place, part in zip(grads, (rows, keys, keys), own):
            part = part[0].transpose(0, 1)
            whole[place] = part if part.shape[1] == whole.shape[1] else part.unflatten(1, (whole.shape[1], -1)).sum(2)
    return grads


def _takes_flash(query: Tensor) -> bool:
    return query.is_cuda and query.dtype != torch.float32


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _one_block(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if query.is_cuda:  # the memory-efficient kernel, the only fused one for float32, has no grouped heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return [_heads_first(x) for x in (query, key, value)]


def _cpu_gradients(inputs: tuple[Tensor, ...], out: Tensor, log_sums: Tensor, causal: bool) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, out, log_sums, 0.0, causal)


def _efficient_gradients(inputs: tuple[Tensor, ...], out: Tensor, log_sums: Tensor, causal: bool) -> Any:
    padded = F.pad(log_sums, (0, -log_sums.shape[-1] % 32), value=math.inf).contiguous()  # as its forward pass pads
    unused_seed, wanted = torch.zeros((), dtype=torch.long), [True, True, True, False]
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(*inputs, None, out, padded, unused_seed, unused_seed, 0.0, wanted, causal)[:3]
