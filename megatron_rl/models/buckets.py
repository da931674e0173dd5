"""Groups tensors into the buckets in which they are synced and exported."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator

import torch
from torch import Tensor


def in_buckets(
    tensors: Iterable[tuple[str, Tensor]], bucket_bytes: float, followers: Container[str] = ()
) -> Iterator[dict[str, Tensor]]:
    """A bucket has one dtype and at most `bucket_bytes`. A tensor that is larger gets a bucket to itself.

    Each of `followers` joins the tensor before it, whether it fits or not.
    """
    open_buckets: dict[torch.dtype, dict[str, Tensor]] = {}
    filled: Counter[torch.dtype] = Counter()
    for name, tensor in tensors:
        overflows = tensor.dtype in open_buckets and filled[tensor.dtype] + tensor.nbytes > bucket_bytes
        if overflows and name not in followers:
            yield open_buckets.pop(tensor.dtype)
            filled[tensor.dtype] = 0
        open_buckets.setdefault(tensor.dtype, {})[name] = tensor
        filled[tensor.dtype] += tensor.nbytes
    yield from open_buckets.values()
