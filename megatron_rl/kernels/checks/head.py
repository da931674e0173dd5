"""The check of the head's two kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from megatron_rl.kernels import rows_torch
from megatron_rl.kernels.checks.comparison import LIMITS, poison_free_memory, require_agreement
from megatron_rl.kernels.head import HeadSettings, fused_head

ROWS, HIDDEN = 9, 32  # neither changes the kernels' compiled form


def check_head(device: torch.device, dtype: torch.dtype, width: int, float32_logits: bool) -> None:
    """`width` is how many entries of the vocabulary the rank has."""
    from megatron_rl.kernels import rows_triton

    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, HIDDEN, generator=generator).to(dtype) for rows in (ROWS, width))
    targets = torch.linspace(0, width - 1, ROWS, dtype=torch.float64).long()
    settings = HeadSettings(width, temperature=4.0, float32_logits=float32_logits, chunk_rows=5)

    def run(where: torch.device, precision: torch.dtype, settings: HeadSettings) -> list[Tensor]:
        inputs = (hidden.to(where, precision), weight.to(where, precision), targets.to(where))
        weight_grad = torch.zeros(weight.shape, device=where)
        poison_free_memory(where, ROWS * width)
        out = fused_head(*inputs, settings, lambda _, p, h: (p + h).sum(), weight_grad, entropy_grad=True)
        assert out.hidden_grad is not None
        return [out.logprobs, out.entropy, out.hidden_grad, weight_grad]

    actual = run(device, dtype, replace(settings, row_kernels=rows_triton))
    expected = run(torch.device("cpu"), torch.float32, replace(settings, row_kernels=rows_torch))
    require_agreement(actual, expected, LIMITS[dtype])
