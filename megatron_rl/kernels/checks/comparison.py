"""Compares a function on the device with the same function in float32 on CPU."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

LIMITS = {torch.bfloat16: 0.03, torch.float32: 2e-3}  # the latter leaves room for TF32 products
SMALL_BLOCK_BYTES = 2**19  # torch's allocator keeps blocks of up to 1 MiB in a pool of their own
SMALL_BLOCKS = 16
POISONED_MULTIPLE = 8  # of the inputs' bytes, which covers the results, the gradients and the kernels' workspace


class Disagreement(Exception):
    """A kernel's result is wrong."""


def check_against_cpu(
    function: Callable[..., Sequence[Tensor]],
    shapes: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
    limit: float | None = None,
) -> None:
    """On random inputs, for the results and all their gradients."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(*shape, generator=generator).to(dtype) for shape in shapes]

    def run(where: torch.device, precision: torch.dtype) -> list[Tensor]:
        leaves = [x.to(where, precision, copy=True).requires_grad_() for x in inputs]
        poison_free_memory(where, sum(x.nbytes for x in leaves))
        with torch.enable_grad():
            results = function(*leaves)
        generator.manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).to(dtype).to(x) for x in results]
        return [*results, *torch.autograd.grad(results, leaves, upstream)]

    require_agreement(run(device, dtype), run(torch.device("cpu"), torch.float32), limit or LIMITS[dtype])


def require_agreement(actual: Iterable[Tensor], expected: Iterable[Tensor], limit: float) -> None:
    for pair in zip(actual, expected, strict=True):
        got, plain = (x.detach().float().cpu() for x in pair)
        if not (got - plain).norm() <= limit * plain.norm():
            raise Disagreement(f"it is off by {(got - plain).norm() / plain.norm():.1e}, where {limit:.0e} is allowed")


def poison_free_memory(device: torch.device, input_bytes: int) -> None:
    """Fresh memory is often zero, which would hide a result that a kernel leaves unwritten. All ones are a NaN."""
    if device.type != "cuda":
        return
    torch.cuda.empty_cache()
    sizes = [POISONED_MULTIPLE * input_bytes + 4 * SMALL_BLOCK_BYTES, *[SMALL_BLOCK_BYTES] * SMALL_BLOCKS]
    held = [_all_ones(size, device) for size in sizes]
    # Small tensors would first take the gaps between older ones.
    small = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_type"] == "small"]
    gaps = [block["size"] for segment in small for block in segment["blocks"] if block["state"] == "inactive"]
    for gap in sorted(gaps):
        held += [_all_ones(min(gap - start, SMALL_BLOCK_BYTES), device) for start in range(0, gap, SMALL_BLOCK_BYTES)]
    del held  # the allocator hands these blocks out next


def _all_ones(size: int, device: torch.device) -> Tensor:
    return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
