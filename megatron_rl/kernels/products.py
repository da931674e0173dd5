"""Matrix products that write into, or add to, a tensor that already exists."""

import torch
from torch import Tensor


def product_into(out: Tensor, left: Tensor, right: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
    """`out` may be float32 for bfloat16 factors."""
    if left.dtype != out.dtype and out.is_cuda:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(accumulate), alpha=scale, out=out)
    else:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(accumulate), alpha=scale)
