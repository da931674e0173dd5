"""cuDNN's dense attention, which is part of torch and uses Hopper's own instructions.

It takes one block a call, and builds a plan for each new shape. So it gets only long blocks, in a few sizes: queries
are padded with zeros, and so are a causal block's keys, which no real query then sees. Other keys cannot be padded.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.attention.blocks import Attended, Blocks, heads_first, joined, tokens_first
from megatron_rl.runtime.rounding import round_up

aten = torch.ops.aten
LEAST_QUERIES = 3072  # below this or the next, one call for all blocks fills the card better
LEAST_KEYS = 1024
SIZES_AN_OCTAVE = 16
LEAST_STEP = 128


def can_run(head_size: int, device: torch.device) -> bool:
    is_hopper = torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and head_size <= 128 and head_size % 8 == 0 and torch.backends.cudnn.is_available()


def keys_taken(queries: int, keys: int, causal: bool) -> int:
    """How many of a block's first keys are worth giving to this kernel."""
    if queries < LEAST_QUERIES or keys < LEAST_KEYS:
        return 0
    return keys if causal else keys - keys % _step(keys)


def forward(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks) -> Attended:
    outs = []
    log_sums = []
    for rows, keys in blocks:
        length = rows.stop - rows.start
        inputs = [_padded(query[rows]), *_keys(key[keys], value[keys], blocks.causal)]
        out, own_sums, *_ = aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, blocks.causal)
        outs.append(tokens_first(out)[:length])
        log_sums.append(own_sums.view(query.shape[1], -1)[:, :length])
    return Attended(joined(outs), joined(log_sums, 1))


def backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, whole: Attended, blocks: Blocks) -> list[Tensor]:
    """A padded query has no gradient, and so adds nothing to the keys'."""
    unused_seed = torch.empty((), dtype=torch.long, device=query.device)
    grads: list[list[Tensor]] = [[], [], []]
    for rows, keys in blocks:
        inputs = [_padded(query[rows]), *_keys(key[keys], value[keys], blocks.causal)]
        sizes = (inputs[0].shape[2], inputs[1].shape[2])
        log_sums = F.pad(whole.log_sums[:, rows], (0, sizes[0] - (rows.stop - rows.start)))
        tensors = (_padded(grad[rows]), *inputs, _padded(whole.out[rows]), log_sums.contiguous()[None, :, :, None])
        no_bias_or_bounds = (None, None, None)
        of_block = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, unused_seed, unused_seed, *no_bias_or_bounds, *sizes, 0.0, blocks.causal
        )
        for parts, place, part in zip(grads, (rows, keys, keys), of_block):
            parts.append(tokens_first(part)[: place.stop - place.start])
    return [joined(parts) for parts in grads]


def _keys(key: Tensor, value: Tensor, causal: bool) -> list[Tensor]:
    return [_padded(x) if causal else heads_first(x.contiguous()) for x in (key, value)]


def _padded(x: Tensor) -> Tensor:
    """Always contiguous, since other strides would be another plan."""
    missing = round_up(len(x), _step(len(x))) - len(x)
    return heads_first(F.pad(x, (0, 0, 0, 0, 0, missing)) if missing else x.contiguous())


def _step(length: int) -> int:
    octave = 1 << (length.bit_length() - 1)
    return max(octave // SIZES_AN_OCTAVE, LEAST_STEP)
