"""Each segment's whole history with the segment itself, laid end to end for a recurrence to run over."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.data.microbatch import Microbatch
from megatron_rl.kernels.layers.delta_rule import Bounds
from megatron_rl.kernels.transfers import on_device


class Histories:
    def __init__(self, microbatch: Microbatch, is_flat: bool, device: torch.device) -> None:
        lengths = list(map(len, microbatch.visible))
        self.bounds = Bounds(lengths, device)
        self.is_flat = is_flat
        if not is_flat:
            last = [np.arange(end - count, end) for end, count in zip(accumulate(lengths), microbatch.query_lengths)]
            self.slots = on_device(np.concatenate(microbatch.visible), device)
            self.own_rows = on_device(np.concatenate(last), device)

    def gather(self, x: Tensor) -> Tensor:
        """From a row for each token of every context rank, and then the same for any prefix."""
        return x if self.is_flat else _GatherRows.apply(x, self.slots)

    def drop_history(self, x: Tensor) -> Tensor:
        """Back to a row for each of this rank's tokens."""
        return x if self.is_flat else x.index_select(0, self.own_rows)


class _GatherRows(torch.autograd.Function):
    """An `index_select` whose backward pass sums a shared row's many gradients in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.shape = x.shape
        ctx.index = index
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        sums = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, grad.float())
        return sums.to(grad.dtype), None


class PrefixRows:
    """What a prefix's microbatch leaves in a delta net for those that read it, and the gradient that they leave for it.

    As with attention's `PrefixKeys`, no autograd graph links them.
    """

    rows: Tensor
    grad: Tensor | None = None

    def leave(self, x: Tensor) -> Tensor:
        """Go on with the result, through which the readers' gradient arrives."""
        self.rows = x.detach().contiguous()
        return _Leave.apply(x, self)

    def read(self, beside: Tensor) -> Tensor:
        """The rows get a gradient whenever `beside` does."""
        return _Read.apply(beside, self)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: PrefixRows) -> Tensor:
        ctx.kept = kept
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        of_readers = ctx.kept.grad
        ctx.kept.grad = None
        return grad if of_readers is None else of_readers.add_(grad).to(grad.dtype), None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _beside: Tensor, kept: PrefixRows) -> Tensor:
        ctx.kept = kept
        return kept.rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:  # type: ignore[override]
        kept = ctx.kept
        kept.grad = grad.to(torch.float32, copy=True) if kept.grad is None else kept.grad.add_(grad)
        return None, None
