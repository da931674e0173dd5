"""The matrix products of many experts at once."""

import torch
from torch import Tensor

from megatron_rl.kernels import choices


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`weights` is [experts, outputs, inputs], and `ends` says where each expert's rows of `x` end."""
    aligned = all(size % 8 == 0 for size in weights.shape[1:])
    if choices.takes("grouped_products", x) and x.dtype == torch.bfloat16 and aligned and len(x):
        return torch._grouped_mm(x, weights.mT, ends)
    runs = x.split(run_lengths(ends).tolist())
    return torch.cat([run @ weight.T for run, weight in zip(runs, weights)])


def run_lengths(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))
