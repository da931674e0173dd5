"""An RMS norm together with the residual sum before it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels import choices
from megatron_rl.kernels.layers.operands import Norm


def add_and_norm(x: Tensor, branch: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `x + branch`, and that sum. Go on with this sum, even with no branch: its gradient is added free."""
    if choices.takes("norm", x):
        from megatron_rl.kernels.layers import norm_triton

        return norm_triton.add_and_norm(x, branch, norm)
    total = x if branch is None else x + branch
    return plain_norm(total, norm), total


def plain_norm(x: Tensor, norm: Norm) -> Tensor:
    if not norm.zero_centred:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    normed = F.rms_norm(x, norm.weight.shape, eps=norm.eps)
    return torch.addcmul(normed, normed, norm.weight)  # in bfloat16, 1 + weight would round a small weight away
