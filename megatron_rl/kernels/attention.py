"""Rotary embeddings by explicit position, and causal attention over segments.

A segment is a run of queries with its own list of keys: everything before it in its sequence, then
itself. The causal diagonal therefore ends at the bottom right. Flat packing, shared prefixes and
context slices differ only in those lists.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.models.architecture import Architecture
from megatron_rl.models.rope import Yarn
from megatron_rl.runtime.errors import RunError


@dataclass
class Segments:
    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor | None  # the segments' keys, concatenated; None when they are the queries' own tokens
    device: torch.device

    @cached_property
    def query_bounds(self) -> Tensor:
        return self._bounds(self.query_lengths)

    @cached_property
    def key_bounds(self) -> Tensor:
        return self.query_bounds if self.key_index is None else self._bounds(self.key_lengths)

    @cached_property
    def query_index(self) -> Tensor:
        """Where the queries' own tokens lie among the segments' keys, concatenated."""
        ends = accumulate(self.key_lengths)
        index = torch.cat([torch.arange(end - length, end) for end, length in zip(ends, self.query_lengths)])
        return index.to(self.device, non_blocking=True)

    @property
    def longest(self) -> tuple[int, int]:
        """Of queries and of keys. An upper bound is enough, and cuDNN's backward pass refuses 1."""
        return max(2, *self.query_lengths), max(2, *self.key_lengths)

    def _bounds(self, lengths: list[int]) -> Tensor:
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(self.device, non_blocking=True)


def rotary_frequencies(model: Architecture) -> Tensor:
    size = model.attention.rotary_size
    frequencies = 1.0 / model.rope_theta ** (torch.arange(0, size, 2).float() / size)
    if model.yarn:
        return _yarn_frequencies(frequencies, model.yarn, model.rope_theta)
    if model.llama3_rope is None:
        return frequencies
    factor, low, high, original_positions = model.llama3_rope
    turns = original_positions * frequencies / (2 * math.pi)  # over the original context
    unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - unscaled_share) * frequencies / factor + unscaled_share * frequencies


def _yarn_frequencies(frequencies: Tensor, yarn: Yarn, theta: float) -> Tensor:
    def index_that_turns(times: float) -> float:
        """The place among the frequencies of one that turns so often over the original context."""
        return len(frequencies) * math.log(yarn.original_positions / (2 * math.pi * times)) / math.log(theta)

    first, last = index_that_turns(yarn.beta_fast), index_that_turns(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)  # the bounds that transformers and SGLang use
    scaled_share = ((torch.arange(len(frequencies)) - first) / (last - first or 0.001)).clamp(0, 1)
    return scaled_share * frequencies / yarn.factor + (1 - scaled_share) * frequencies


def rotary_table(
    frequencies: Tensor, positions: Tensor, dtype: torch.dtype, magnitude: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines, [tokens, 1, rotary size]."""
    angles = positions[:, None, None].float() * frequencies
    cos, sin = (magnitude * angles.cos()).to(dtype), (magnitude * angles.sin()).to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Where the table is narrower than a head, the rest of the head stays as it is."""
    if (size := cos.shape[-1]) < x.shape[-1]:
        rotating, staying = x.split([size, x.shape[-1] - size], -1)
        return torch.cat([rotate(rotating, cos, signed_sin), staying], -1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)


def segment_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    """All tensors are [tokens, heads, head size]."""
    if query.is_cuda and query.dtype != torch.float32:
        return _flash_attention(query, key, value.contiguous(), segments)
    return _plain_attention(query, gather_keys(key, segments), gather_keys(value, segments), segments)


def gather_keys(x: Tensor, segments: Segments) -> Tensor:
    """From one row for each token to one for each key of each segment."""
    return x if segments.key_index is None else _GatherRows.apply(x, segments.key_index)


class _GatherRows(torch.autograd.Function):
    """An `index_select` whose backward pass sums a shared row's many gradients in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.shape, ctx.index = x.shape, index
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        sums = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, grad.float())
        return sums.to(grad.dtype), None


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    if query.is_cuda:  # the memory-efficient kernel, the only fused one for float32, has no grouped heads
        key, value = _repeat_heads(query, key), _repeat_heads(query, value)
    outputs = []
    pieces = zip(
        query.split(segments.query_lengths), key.split(segments.key_lengths), value.split(segments.key_lengths)
    )
    for q, k, v in pieces:
        length, prefix, mask = len(q), len(k) - len(q), None
        if prefix > length:
            mask = torch.ones(length, len(k), dtype=torch.bool, device=q.device).tril_(prefix)
        elif prefix:  # a few idle queries cost less than a mask, under which no block is skipped
            q = F.pad(q, (0, 0, 0, 0, prefix, 0))
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        outputs.append(out[0].transpose(0, 1)[-length:])
    return torch.cat(outputs)


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no such argument, and always takes grouped heads.
    grouped = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
    sizes = (segments.query_bounds, segments.key_bounds, *segments.longest)
    gathered = (gather_keys(key, segments), gather_keys(value, segments))
    with _gathering_again(gathered, (key, value), segments.key_index):
        out = varlen_attn(query, *gathered, *sizes, window_size=(-1, 0), **grouped)  # type: ignore[arg-type]
    assert isinstance(out, Tensor)
    return out


def _gathering_again(
    gathered: Sequence[Tensor], sources: Sequence[Tensor], index: Tensor | None
) -> AbstractContextManager[Any]:
    """Keeps the sources for the backward pass in place of their gathered copies, which are many times as large."""
    if index is None:
        return nullcontext()
    # By address: autograd keeps these hooks until the backward pass, and they must not keep the copies alive.
    source_at = {copy.data_ptr(): source.detach() for copy, source in zip(gathered, sources)}

    def save(tensor: Tensor) -> Callable[[], Tensor]:
        source = source_at.get(tensor.data_ptr())
        if source is not None:
            return lambda: source.index_select(0, index)
        kept = tensor.detach()
        return lambda: kept

    return torch.autograd.graph.saved_tensors_hooks(save, lambda restore: restore())


def _repeat_heads(query: Tensor, x: Tensor) -> Tensor:
    return x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def check_attention(device: torch.device, dtype: torch.dtype, head_size: int, gathers_keys: bool) -> None:
    """Stops the run unless attention on this device, flat and with a shared prefix, agrees with float32 on CPU."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(340, heads, head_size, generator=generator).to(dtype) for heads in (4, 2, 2, 4)]
    shared = torch.cat([torch.arange(200), torch.arange(150), torch.arange(200, 340)])

    def run(where: torch.device, precision: torch.dtype, index: Tensor | None) -> Tensor:
        *leaves, upstream = (x.to(where, precision, copy=True).requires_grad_() for x in inputs)
        key_lengths = [200, 140 if index is None else 290]
        segments = Segments([200, 140], key_lengths, None if index is None else index.to(where), where)
        out = segment_attention(leaves[0], leaves[1], leaves[2], segments)
        return torch.cat(
            [x.detach().float().cpu().flatten() for x in (out, *torch.autograd.grad(out, leaves, upstream))]
        )

    for index in (None, shared) if gathers_keys else (None,):
        expected = run(torch.device("cpu"), torch.float32, index)
        if not (run(device, dtype, index) - expected).norm() <= 0.03 * expected.norm():
            mend = "set train.share_prefixes=false and parallel.context=1, or " if index is not None else ""
            raise RunError(f"attention on {device} disagrees with the plain path; {mend}try another torch version")
