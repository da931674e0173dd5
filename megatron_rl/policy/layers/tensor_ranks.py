"""The collectives around a pair of linear layers that tensor ranks split, without autograd."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor


class Arriving(NamedTuple):
    """The result of a collective that runs while the caller launches other work."""

    result: Tensor
    work: Any = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result


class TensorRanks:
    def __init__(self, group: dist.ProcessGroup, splits_tokens: bool) -> None:
        self.group = group
        self.size = group.size()
        self.splits_tokens = splits_tokens  # outside the linear layers, which is sequence parallelism

    def gather(self, x: Tensor, overlaps: bool = False) -> Arriving:
        """From this rank's tokens to all."""
        if not self.splits_tokens:
            return Arriving(x)
        whole = x.new_empty((x.shape[0] * self.size, x.shape[1]))
        return Arriving(whole, dist.all_gather_into_tensor(whole, x, self.group, async_op=overlaps))

    def sum(self, part: Tensor, overlaps: bool = False) -> Arriving:
        """From each rank's part for all tokens, which it may overwrite, to the sum for this rank's tokens."""
        if self.size == 1:
            return Arriving(part)
        if not self.splits_tokens:
            return Arriving(part, dist.all_reduce(part, group=self.group, async_op=overlaps))
        own = part.new_empty((part.shape[0] // self.size, part.shape[1]))
        return Arriving(own, dist.reduce_scatter_tensor(own, part, group=self.group, async_op=overlaps))
