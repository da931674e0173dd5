"""Groups tensors into the buckets in which they are synced and exported."""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def in_buckets(tensors: Iterable[tuple[str, Tensor]], bucket_bytes: float) -> Iterator[dict[str, Tensor]]:
    """A bucket has one dtype and at most `bucket_bytes`. A tensor that is larger gets a bucket to itself."""
    open_buckets: dict[torch.dtype, dict[str, Tensor]] = {}
    filled: Counter[torch.dtype] = Counter()
    for name, tensor in tensors:
        if tensor.dtype in open_buckets and filled[tensor.dtype] + tensor.nbytes > bucket_bytes:
            yield open_buckets.pop(tensor.dtype)
            filled[tensor.dtype] = 0
        open_buckets.setdefault(tensor.dtype, {})[name] = tensor
        filled[tensor.dtype] += tensor.nbytes
    yield from open_buckets.values()
