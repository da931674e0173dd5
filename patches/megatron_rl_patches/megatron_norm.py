"""An exact gradient norm for Megatron without Transformer Engine or apex."""

from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.utils import local_multi_tensor_l2_norm

from megatron_rl_patches import require_version

CPU_BLOCK = 2**16


def install() -> None:
    require_version("megatron-core")
    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = l2_norm


def l2_norm(_chunk_size: int, _flag: Any, tensor_lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
    """torch's float32 norm on CPU drifts with a tensor's length, and so with how a layout shards it."""
    tensors = [tensor.flatten() for tensors in tensor_lists for tensor in tensors]
    blocks = [block for tensor in tensors for block in ([tensor] if tensor.is_cuda else tensor.split(CPU_BLOCK))]
    return torch.stack(torch._foreach_norm(blocks)).double().norm().float().reshape(1), None
