"""The fused vocab-parallel head: logprobs, entropy, loss and both gradients in one pass.

Each chunk of rows costs three matrix products and one collective. Only one chunk's logits exist at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.kernels import choices, rows_torch
from megatron_rl.kernels.products import product_into

HEAD_CHUNK_ROWS = 4096  # on CUDA

# (the chunk's rows, their logprobs, their entropies) -> the chunk's part of the loss
type ChunkLoss = Callable[[slice, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class HeadSettings:
    vocab_size: int  # without padding
    temperature: float = 1.0
    group: dist.ProcessGroup | None = None  # over which the vocabulary is split
    float32_logits: bool = False
    chunk_rows: int | None = None
    row_kernels: ModuleType | None = None  # by default Triton's on CUDA and torch's on CPU

    def rows_per_chunk(self, weight: Tensor) -> int:
        if self.chunk_rows:
            return self.chunk_rows
        # Every chunk reads the weight twice and rewrites its gradient, which large chunks amortise.
        return HEAD_CHUNK_ROWS if weight.is_cuda else 512


@dataclass
class HeadResult:
    logprobs: Tensor
    entropy: Tensor
    loss: Tensor
    hidden_grad: Tensor | None  # this shard's part, still to be summed over the group


def even_bounds(rows: int, limit: int) -> list[int]:
    chunks = max(-(-rows // limit), 1)
    return [rows * chunk // chunks for chunk in range(chunks + 1)]


@torch.no_grad()
def fused_head(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    settings: HeadSettings,
    loss_fn: ChunkLoss | None = None,
    weight_grad: Tensor | None = None,
    *,
    entropy_grad: bool = False,
    bounds: Sequence[int] | None = None,
) -> HeadResult:
    """Scores `targets` [rows] from `hidden` [rows, H] and this rank's vocabulary shard `weight` [V, H].

    With `loss_fn`, also returns the hidden states' gradient, and adds the weight's into any `weight_grad`.
    `entropy_grad` says whether the loss differentiates the entropy. `bounds` are the chunks' edges.
    """
    kernels = settings.row_kernels or _row_kernels(hidden.device)
    bounds = bounds or even_bounds(len(hidden), settings.rows_per_chunk(weight))
    first = (settings.group.rank() if settings.group else 0) * len(weight)
    width = max(0, min(len(weight), settings.vocab_size - first))  # padding never enters a product
    weight = weight[:width]
    columns = targets - first
    scale = 1 / settings.temperature
    exact = torch.promote_types(hidden.dtype, torch.float32)
    result = HeadResult(
        logprobs=hidden.new_empty(len(hidden), dtype=exact),
        entropy=hidden.new_empty(len(hidden), dtype=exact),
        loss=hidden.new_zeros((), dtype=exact),
        hidden_grad=hidden.new_empty(hidden.shape) if loss_fn else None,
    )
    largest = max(end - start for start, end in pairwise(bounds))
    # torch's row passes work in place, and so need the wider type too.
    wide_logits = settings.float32_logits or not hidden.is_cuda or kernels is rows_torch
    stride = (width // 64 + 1) * 64  # aligned, and off the powers of two at which rows evict each other from cache
    logits_buffer = hidden.new_empty(largest, stride, dtype=exact if wide_logits else hidden.dtype)
    same_buffer = loss_fn is None or logits_buffer.dtype == hidden.dtype
    grad_buffer = logits_buffer if same_buffer else hidden.new_empty(largest, stride)

    for rows in (slice(start, end) for start, end in pairwise(bounds) if end > start):
        x = hidden[rows]
        logits = logits_buffer[: len(x), :width]
        logits_grad = grad_buffer[: len(x), :width]
        product_into(logits, x, weight.T, scale)
        local = kernels.statistics(logits, columns[rows], entropy_grad) if width else _no_columns(len(x), logits)
        offset, result.logprobs[rows], result.entropy[rows] = _combine(local, settings.group)
        if loss_fn is None:
            continue
        assert result.hidden_grad is not None
        with torch.enable_grad():
            leaves = [values[rows].clone().requires_grad_() for values in (result.logprobs, result.entropy)]
            loss = loss_fn(rows, *leaves)
            grads = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
        result.loss += loss
        if width:
            row_state = torch.stack([local[0], offset, result.entropy[rows], *grads])
            kernels.gradient(logits, logits_grad, columns[rows], row_state, entropy_grad)
        if width and weight_grad is not None:
            product_into(weight_grad[:width], logits_grad.T, x, scale, accumulate=True)
        product_into(result.hidden_grad[rows], logits_grad, weight, scale)
    return result


def _row_kernels(device: torch.device) -> ModuleType:
    if device.type != "cuda" or not choices.allowed("head"):
        return rows_torch
    from megatron_rl.kernels import rows_triton

    return rows_triton


def _no_columns(rows: int, like: Tensor) -> Tensor:
    statistics = like.new_zeros(4, rows, dtype=torch.promote_types(like.dtype, torch.float32))
    statistics[0] = -1e30
    return statistics


def _combine(local: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor]:
    """From each shard's statistics to the logprob of this shard's largest logit, the target's, and the entropy."""
    shards = local[None]
    if group is not None and group.size() > 1:
        shards = local.new_empty(group.size(), *local.shape)
        dist.all_gather_into_tensor(shards.flatten(0, 1), local, group=group)
    peaks, masses, moments, target_logits = shards.unbind(1)
    peak = peaks.amax(0)
    shifts = peaks - peak
    rescale = shifts.exp()
    mass = (rescale * masses).sum(0)
    log_mass = mass.log()
    entropy = log_mass - (rescale * (moments + shifts * masses)).sum(0) / mass
    return local[0] - peak - log_mass, target_logits.sum(0) - peak - log_mass, entropy
