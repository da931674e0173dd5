"""The kernels behind torch's `scaled_dot_product_attention` that take every dtype, called once for each block."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.attention.blocks import Attended, Blocks, heads_first, tokens_first

aten = torch.ops.aten


def forward(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks) -> Attended:
    out = query.new_empty(query.shape)
    log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.promote_types(query.dtype, torch.float32))
    for rows, keys in blocks:
        inputs = _one_block(query[rows], key[keys], value[keys])
        if query.is_cuda:
            result = aten._scaled_dot_product_efficient_attention(*inputs, None, True, 0.0, blocks.causal)
        else:
            result = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, blocks.causal)
        block_out, block_sums, *_ = result
        out[rows] = tokens_first(block_out)
        log_sums[:, rows] = block_sums[0, :, : rows.stop - rows.start]
    return Attended(out, log_sums)


def backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, whole: Attended, blocks: Blocks) -> list[Tensor]:
    grads = [x.new_empty(x.shape) for x in (query, key, value)]
    gradients = _efficient_gradients if query.is_cuda else _cpu_gradients
    for rows, keys in blocks:
        inputs = (heads_first(grad[rows]), *_one_block(query[rows], key[keys], value[keys]))
        of_block = gradients(inputs, heads_first(whole.out[rows]), whole.log_sums[None, :, rows], blocks.causal)
        for total, place, part in zip(grads, (rows, keys, keys), map(tokens_first, of_block)):
            total[place] = part if part.shape[1] == total.shape[1] else part.unflatten(1, (total.shape[1], -1)).sum(2)
    return grads


def _one_block(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if query.is_cuda:  # the memory-efficient kernel, the only fused one for float32, has no grouped heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return [heads_first(x) for x in (query, key, value)]


def _cpu_gradients(inputs: tuple[Tensor, ...], out: Tensor, log_sums: Tensor, causal: bool) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, out, log_sums, 0.0, causal)


def _efficient_gradients(inputs: tuple[Tensor, ...], out: Tensor, log_sums: Tensor, causal: bool) -> Any:
    padded = F.pad(log_sums, (0, -log_sums.shape[-1] % 32), value=math.inf).contiguous()  # as its forward pass pads
    unused_seed = torch.zeros((), dtype=torch.long)
    wanted = [True, True, True, False]
    gradients = aten._scaled_dot_product_efficient_attention_backward
    return gradients(*inputs, None, out, padded, unused_seed, unused_seed, 0.0, wanted, causal)[:3]
