"""Causal attention over segments, whose histories may be shared, and may lie on other context ranks.

Each segment first attends to itself, and then to each part of its history (data/lookbacks.py). The results are merged
by their log-sum-exp. A rank holds the keys of other ranks only while it reads them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.data.lookbacks import Lookback
from megatron_rl.kernels.attention_blocks import Blocks, attend_blocks, block_gradients
from megatron_rl.kernels.upload import on_device
from megatron_rl.runtime.rounding import divide_up

MULTIPROCESSORS, KEYS_PER_THREAD_BLOCK, LEAST_QUERIES = 132, 128, 512


def filling_the_card(lookback: Lookback, heads: int) -> Lookback:
    """Flash attention's backward pass divides its work by keys, so one short prompt would leave most of a card idle."""
    thread_blocks = heads * sum(divide_up(keys, KEYS_PER_THREAD_BLOCK) for keys in lookback.key_lengths)
    pieces = MULTIPROCESSORS // thread_blocks
    return lookback.in_pieces(pieces, LEAST_QUERIES) if pieces > 1 else lookback


class _Part:
    """A lookback on the device."""

    def __init__(self, lookback: Lookback, device: torch.device) -> None:
        self.source = lookback.source
        self.blocks = Blocks(lookback.query_lengths, lookback.key_lengths, causal=False, device=device)
        self.row_index, self.key_index = on_device(lookback.query_rows, device), on_device(lookback.key_rows, device)
        first, last = int(lookback.query_rows[0]), int(lookback.query_rows[-1])
        self.run = slice(first, last + 1) if last - first + 1 == len(lookback.query_rows) else None
        self.repeats_keys = bool(np.bincount(lookback.key_rows).max() > 1)

    def rows_of(self, x: Tensor) -> Tensor:
        return x[self.run] if self.run else x.index_select(0, self.row_index)

    def keys_of(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key.index_select(0, self.key_index), value.index_select(0, self.key_index)

    def add_to_rows(self, whole: Tensor, part: Tensor) -> None:
        if self.run:
            whole[self.run].add_(part)
        else:
            whole.index_add_(0, self.row_index, part.to(whole.dtype))


class Segments:
    """How one microbatch attends. All layers use the same object."""

    def __init__(
        self,
        lengths: list[int],
        lookbacks: list[Lookback],
        device: torch.device,
        context_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.own = Blocks(lengths, lengths, causal=True, device=device)
        self.parts = [_Part(lookback, device) for lookback in lookbacks]
        self.group = context_group
        self.rank, self.ranks = (context_group.rank(), context_group.size()) if context_group else (0, 1)
        # A sum of few terms may be rounded after each. One of many may not.
        self.has_many_parts = len(self.parts) > 2
        self.reads_keys_often = self.has_many_parts or any(part.repeats_keys for part in self.parts)

    @property
    def is_flat(self) -> bool:
        return not self.parts and self.ranks == 1

    def sources(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, list[_Part], Tensor, Tensor]]:
        """Collective. For each rank, by its distance back in the ring: the parts that read it, its keys and its values.

        The next rank's travel while the caller works on these.
        """
        own = torch.stack([key, value]) if self.ranks > 1 else key
        for distance in range(self.ranks):
            incoming = self.shift(own, distance + 1) if distance + 1 < self.ranks else None
            source = (self.rank - distance) % self.ranks
            yield distance, [part for part in self.parts if part.source == source], key, value
            if incoming:
                key, value = incoming.wait()

    def shift(self, x: Tensor, distance: int) -> "_Incoming":
        """Starts to send `x` so many ranks on, and to receive from so many ranks back."""
        sent, received = [0] * self.ranks, [0] * self.ranks
        sent[(self.rank + distance) % self.ranks] = received[(self.rank - distance) % self.ranks] = len(x)
        buffer = torch.empty_like(x)
        return _Incoming(buffer, dist.all_to_all_single(buffer, x, received, sent, self.group, async_op=True))


class _Incoming:
    def __init__(self, buffer: Tensor, work: Any) -> None:
        self.buffer, self.work = buffer, work

    def wait(self) -> Tensor:
        self.work.wait()
        return self.buffer


def segment_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    """All tensors are [tokens, heads, head size]. Collective over the context ranks."""
    return _SegmentAttention.apply(query, key, value, segments)


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        out, log_sums = attend_blocks(query, key, value, segments.own)
        out = _widened(out, segments.has_many_parts)
        for _, parts, keys, values in segments.sources(key, value):
            for part in parts:
                further = attend_blocks(part.rows_of(query), *part.keys_of(keys, values), part.blocks)
                merge(out, log_sums, *further, part.row_index)
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, log_sums)
        ctx.segments = segments
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        (query, key, value, out, log_sums), segments, grad = ctx.saved_tensors, ctx.segments, grad.contiguous()
        own = block_gradients(grad, query, key, value, out, log_sums, segments.own)
        query_grad = _widened(own.pop(0), segments.has_many_parts)
        own_grads = [_widened(own.pop(0), segments.reads_keys_often) for _ in range(2)]

        def add_gradients(part: _Part, keys: Tensor, values: Tensor, sums: Any) -> None:
            inputs = (part.rows_of(grad), part.rows_of(query), *part.keys_of(keys, values), part.rows_of(out))
            grads = block_gradients(*inputs, log_sums.index_select(1, part.row_index), part.blocks)
            part.add_to_rows(query_grad, grads[0])
            for whole, by_block in zip(sums, grads[1:]):
                whole.index_add_(0, part.key_index, by_block.to(whole.dtype))

        for distance, parts, keys, values in segments.sources(key, value):
            sums: Any = own_grads[0].new_zeros(2, *key.shape) if distance else own_grads
            for part in parts:
                add_gradients(part, keys, values, sums)
            if distance:  # another rank's keys, so their gradients go back there
                for whole, returned in zip(own_grads, segments.shift(sums.to(key.dtype), -distance).wait()):
                    whole.add_(returned)
        return query_grad.to(query.dtype), own_grads[0].to(key.dtype), own_grads[1].to(value.dtype), None


def _widened(x: Tensor, takes_many_terms: bool) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)) if takes_many_terms else x


def merge(out: Tensor, log_sums: Tensor, further_out: Tensor, further_log_sums: Tensor, rows: Tensor) -> None:
    """Updates these rows of `out` and `log_sums` with their attention over further keys."""
    if out.is_cuda:
        from megatron_rl.kernels import merge_triton

        merge_triton.merge(out, log_sums, further_out, further_log_sums, rows)
        return
    merged = torch.logaddexp(log_sums[:, rows], further_log_sums)
    share = (further_log_sums - merged).exp().T[..., None]
    out[rows] = torch.lerp(out[rows].to(share.dtype), further_out.to(share.dtype), share).to(out.dtype)
    log_sums[:, rows] = merged
