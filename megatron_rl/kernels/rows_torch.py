"""The head's two passes over a chunk of logits, in torch, a cache-sized block of rows at a time.

rows_triton.py has the same two functions. With z one shard's logits, after temperature, and m their maximum,
`statistics` gives m, Σ exp(z − m), Σ exp(z − m)(z − m) and the target's z (0 if it is on another shard).
"""

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**20
CUDA_BLOCK_ELEMENTS = 2**25  # a card needs larger ones, or it waits for their launches


def statistics(logits: Tensor, columns: Tensor, entropy_grad: bool) -> Tensor:
    """Returns [4, rows]. Leaves in `logits` what `gradient` needs: z − m, or without `entropy_grad` its exp."""
    out = logits.new_empty(4, len(logits))
    peak, mass, moment, target = out
    index, here = _own_columns(columns, logits)
    target.copy_(logits.gather(1, index)[:, 0].where(here, 0))
    for rows, block, scratch in _blocks(logits):
        shifted, exponential = (block, scratch) if entropy_grad else (scratch, block)
        torch.amax(block, 1, out=peak[rows])
        torch.sub(block, peak[rows, None], out=shifted)
        torch.sum(torch.exp(shifted, out=exponential), 1, out=mass[rows])
        torch.sum(scratch.mul_(block), 1, out=moment[rows])
    return out


def gradient(logits: Tensor, out: Tensor, columns: Tensor, row_state: Tensor, entropy_grad: bool) -> None:
    """Writes the loss's gradient with respect to z into `out`, which may be `logits`.

    `row_state` [5, rows] holds m, the logprob at m, the entropy, and the loss's derivatives g by the target's
    logprob and h by the entropy. The gradient is g·onehot − p·(g + h·(log p + entropy)).
    """
    _, offset, entropy, by_logprob, by_entropy = row_state[:, :, None]
    factor = -offset.exp()
    if entropy_grad:
        constant = factor * (by_logprob + by_entropy * (offset + entropy))
        slope = factor * by_entropy
        for rows, block, scratch in _blocks(logits):
            torch.exp(block, out=scratch)
            block.mul_(slope[rows]).add_(constant[rows]).mul_(scratch)
    else:
        logits *= factor * by_logprob
    index, here = _own_columns(columns, logits)
    logits.scatter_add_(1, index, by_logprob.where(here[:, None], 0))
    if out.data_ptr() != logits.data_ptr():
        out.copy_(logits)


def _own_columns(columns: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    index = columns.clamp(0, logits.shape[1] - 1)
    return index[:, None], index == columns


def _blocks(logits: Tensor) -> list[tuple[slice, Tensor, Tensor]]:
    height = max(1, min(len(logits), (CUDA_BLOCK_ELEMENTS if logits.is_cuda else BLOCK_ELEMENTS) // logits.shape[1]))
    scratch = logits.new_empty(height, logits.shape[1])
    return [
        (slice(start, start + height), block, scratch[: len(block)])
        for start, block in zip(range(0, len(logits), height), logits.split(height))
    ]
