"""Start-up checks. Each runs a kernel on the device, forward and backward, at the model's own widths."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_rl.data.lookbacks import History, lookbacks
from megatron_rl.kernels.attention import Segments, segment_attention
from megatron_rl.kernels.grouped import grouped_linear
from megatron_rl.kernels.norm import Norm, add_and_norm
from megatron_rl.kernels.placement import Placement
from megatron_rl.kernels.qkv import split_heads
from megatron_rl.kernels.rotary import rotary_table
from megatron_rl.kernels.routing import router_logits
from megatron_rl.models.attention_kinds import Attention
from megatron_rl.runtime.errors import RunError

TOKENS = 37  # more than a tile of most widths, and a multiple of none
LIMITS = {torch.bfloat16: 0.03, torch.float32: 2e-3}  # the latter leaves room for TF32 products


def check_against_cpu(
    name: str,
    function: Callable[..., Sequence[Tensor]],
    shapes: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
    mend: str = "check the versions of torch, Triton and the driver",
) -> None:
    """Stops the run unless the results on random inputs, and all their gradients, agree with float32 on CPU."""

    def run(where: torch.device, precision: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def random(shape: Sequence[int]) -> Tensor:
            return torch.randn(*shape, generator=generator).to(dtype).to(where, precision)

        leaves = [random(shape).requires_grad_() for shape in shapes]
        with torch.enable_grad():
            results = function(*leaves)
        grads = torch.autograd.grad(results, leaves, [random(x.shape).to(x.dtype) for x in results])
        return [x.detach().float().cpu() for x in (*results, *grads)]

    for actual, expected in zip(run(device, dtype), run(torch.device("cpu"), torch.float32), strict=True):
        if not (actual - expected).norm() <= LIMITS[dtype] * expected.norm():
            raise RunError(f"{name} on {device} disagrees with the plain path in {dtype}; {mend}")


def check_norm(device: torch.device, dtype: torch.dtype, width: int, zero_centred: bool) -> None:
    def three_ways(x: Tensor, branch: Tensor, weight: Tensor) -> list[Tensor]:
        norm = Norm(weight, 1e-6, zero_centred)
        return [*add_and_norm(x, branch, norm), *add_and_norm(x, None, norm), add_and_norm(branch, None, norm)[0]]

    check_against_cpu("the RMS norm", three_ways, [(TOKENS, width), (TOKENS, width), (width,)], device, dtype)


def check_rotation(device: torch.device, dtype: torch.dtype, kind: Attention, zero_centred: bool) -> None:
    def split(qkv: Tensor, *weights: Tensor) -> list[Tensor]:
        frequencies = torch.linspace(0.1, 1, kind.rotary_size // 2).to(qkv.device)
        rotary = rotary_table(frequencies, torch.arange(TOKENS).to(qkv.device), qkv.dtype)
        norms = (Norm(weights[0], 1e-6, zero_centred), Norm(weights[1], 1e-6, zero_centred)) if weights else None
        return [x for x in split_heads(qkv, kind.output_gate, norms, rotary) if x is not None]

    slots = kind.heads // kind.kv_heads * (1 + kind.output_gate) + 2
    shapes = [(TOKENS, kind.kv_heads, slots, kind.head_size), *[(kind.head_size,)] * 2 * kind.qk_norm]
    check_against_cpu("the rotary embedding", split, shapes, device, dtype)


def check_attention(device: torch.device, dtype: torch.dtype, head_size: int, looks_back: bool) -> None:
    """Flat; then with two responses to a prompt of 150 tokens; then with a third, which shares 10 tokens more."""
    lengths, prompt = [200, 60, 41, 39], np.arange(150)
    responses = [History(range(200, 260), prompt, 150), History(range(260, 301), prompt, 150)]
    late = [History(range(301, 340), np.arange(160), 155)]
    mend = "set train.share_prefixes=false and parallel.context=1, or try another torch version"
    for histories in ([], responses, responses + late) if looks_back else ([],):

        def attend(query: Tensor, key: Tensor, value: Tensor, histories: list[History] = histories) -> list[Tensor]:
            segments = Segments(lengths, lookbacks(histories, 1, sum(lengths)), query.device)
            return [segment_attention(query, key, value, segments)]

        shapes = [(sum(lengths), heads, head_size) for heads in (4, 2, 2)]
        check_against_cpu(
            "attention", attend, shapes, device, dtype, mend if histories else "try another torch version"
        )


def check_experts(device: torch.device, dtype: torch.dtype, hidden: int, per_token: int) -> None:
    """Of four experts one gets no token, and a fifth is on another rank."""
    choices = torch.tensor([0, 4, 1, 3, 3, 0, 3]).repeat(TOKENS * per_token)[: TOKENS * per_token].view(TOKENS, -1)

    def through_experts(x: Tensor, weights: Tensor, router: Tensor) -> list[Tensor]:
        placement = Placement(choices.short().to(x.device), bins=4)
        placement.keep(int((choices < 4).sum()))
        rows = placement.spread(x)
        return [placement.collect(rows), grouped_linear(rows, weights, placement.ends), router_logits(x, router)]

    shapes = [(TOKENS, hidden), (4, 32, hidden), (8, hidden)]
    check_against_cpu("the experts' dispatch or grouped product", through_experts, shapes, device, dtype)
