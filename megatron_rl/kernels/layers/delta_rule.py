"""The recurrence of a gated delta net, and the short convolution before it, over sequences that lie end to end.

Each value head keeps a matrix S, which starts at zero. A token with key k and value v decays it, corrects what it
recalls for k towards v, and then reads it with the query q:

    S = exp(log_decay) S;    S += k (strength (v - Sᵀk))ᵀ;    output = Sᵀq / √(key size)

Queries and keys are scaled to length 1 first. On CUDA in bfloat16 the kernels are flash-linear-attention's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels import choices
from megatron_rl.runtime.errors import InputError

CHUNK_TOKENS = 64


@dataclass
class Bounds:
    """Where the sequences start and end. flash-linear-attention caches its tables by these tensors' identity."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def keywords(self) -> dict[str, Tensor]:
        on_host = torch.tensor([0, *accumulate(self.lengths)])  # with which the kernels need not wait for the device
        return {"cu_seqlens": on_host.to(self.device, non_blocking=True), "cu_seqlens_cpu": on_host}


class FusedKernels(NamedTuple):
    convolution: Callable[..., Any]
    delta_rule: Callable[..., Any]


def fused_kernels() -> FusedKernels:
    try:
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError as error:
        raise InputError(
            f"on a GPU this model needs the kernels of flash-linear-attention ({error}); pip install 'fla-core>=0.6.2'"
        ) from None
    return FusedKernels(causal_conv1d, chunk_gated_delta_rule)


def _takes_fused_kernels(x: Tensor) -> bool:
    return choices.takes("delta_net", x) and x.dtype != torch.float32  # they would multiply float32 in TF32


def convolve(x: Tensor, filters: Tensor, bounds: Bounds) -> Tensor:
    """A causal convolution of each channel, then SiLU. `x` is [tokens, channels], and `filters` [channels, window]."""
    if _takes_fused_kernels(x):
        return fused_kernels().convolution(x[None], weight=filters, activation="silu", **bounds.keywords)[0][0]
    window = filters.shape[1]
    outputs = []
    for sequence in x.float().split(bounds.lengths):
        windows = F.pad(sequence, (0, 0, window - 1, 0)).unfold(0, window, 1)
        outputs.append((windows * filters.float()).sum(-1))
    return F.silu(torch.cat(outputs)).to(x.dtype)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, bounds: Bounds
) -> Tensor:
    """The first three are [tokens, heads, size], and the next two [tokens, value heads]."""
    if _takes_fused_kernels(query):
        inputs = {"q": query, "k": key, "v": value, "g": log_decay, "beta": strength}
        batch = {name: x[None] for name, x in inputs.items()}
        return fused_kernels().delta_rule(**batch, use_qk_l2norm_in_kernel=True, **bounds.keywords)[0][0]
    query, key = (_unit_length(x).repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    parts = (query / key.shape[-1] ** 0.5, key, value, log_decay[..., None], strength[..., None])
    sequences = zip(*(x.float().transpose(0, 1).split(bounds.lengths, dim=1) for x in parts))
    return torch.cat([_one_sequence(*sequence) for sequence in sequences], 1).transpose(0, 1).to(value.dtype)


def _unit_length(x: Tensor) -> Tensor:
    return x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _one_sequence(*parts: Tensor) -> Tensor:
    """Takes a chunk of tokens at a time. All tensors are [heads, tokens, size or 1]."""
    heads, _, key_size = parts[1].shape
    state = parts[1].new_zeros(heads, key_size, parts[2].shape[-1])
    outputs = []
    for query, key, value, log_decay, strength in zip(*(x.split(CHUNK_TOKENS, dim=1) for x in parts)):
        total = log_decay.cumsum(1)
        state_left = total.exp()  # at each token, of the state that the chunk began with
        write_left = (total - total.mT).tril().exp().tril()  # at token i, of what token j wrote
        # What a token writes depends on what it recalls of the writes before it, which makes a triangular system.
        recalled = strength * (key @ key.mT) * write_left
        wanted = strength * (value - state_left * (key @ state))
        writes = torch.linalg.solve_triangular(recalled, wanted, upper=False, unitriangular=True)
        outputs.append(state_left * (query @ state) + (query @ key.mT * write_left) @ writes)
        state = state_left[:, -1:] * state + key.mT @ (write_left[:, -1:].mT * writes)
    return torch.cat(outputs, 1)
