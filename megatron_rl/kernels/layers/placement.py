"""Sorts tokens by their experts, and sums the experts' results for each token, without the host."""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.kernels import choices


class TokenPlacement:
    """Where each token's choices lie once they are sorted into bins. Choices from `bins` up are left out."""

    def __init__(self, choices: Tensor, bins: int) -> None:
        """`choices` is [tokens, choices per token]."""
        choices = choices.short()  # a radix sort takes a pass for each byte
        in_order, self.order = choices.flatten().sort(stable=True)
        limits = torch.arange(bins, dtype=choices.dtype, device=choices.device)
        self.ends = torch.searchsorted(in_order, limits, right=True, out_int32=True)  # of each bin
        numbers = torch.arange(choices.numel(), dtype=torch.int32, device=choices.device)
        self.places = torch.empty_like(numbers).scatter_(0, self.order, numbers).view(choices.shape)

    def keep(self, rows: int) -> None:
        """Where choices are left out, the host must be told the last of `ends`."""
        self.order = self.order[:rows].clone()

    def spread(self, x: Tensor) -> Tensor:
        """From a row for each token to one for each choice, sorted."""
        return _Move.apply(x, self, True)

    def collect(self, x: Tensor) -> Tensor:
        """The reverse: each token's sum over its choices."""
        return _Move.apply(x, self, False)

    def sort(self, by_choice: Tensor) -> Tensor:
        """For values such as weights, of which every choice has its own."""
        return by_choice.flatten().index_select(0, self.order)


class _Move(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, placement: TokenPlacement, spreads: bool) -> Tensor:
        ctx.placement = placement
        ctx.spreads = spreads
        return _move(x, placement, spreads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _move(grad, ctx.placement, not ctx.spreads), None, None


def _move(x: Tensor, placement: TokenPlacement, spreads: bool) -> Tensor:
    places = placement.places
    order = placement.order
    if choices.takes("placement", x):
        from megatron_rl.kernels.layers import placement_triton

        return placement_triton.spread(x, places, len(order)) if spreads else placement_triton.collect(x, places)
    tokens = order // places.shape[1]
    if spreads:
        return x.index_select(0, tokens)
    sums = x.new_zeros(len(places), x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    return sums.index_add_(0, tokens, x.to(sums.dtype)).to(x.dtype)
