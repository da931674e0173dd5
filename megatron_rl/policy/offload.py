"""Parks tensors in host memory without changing their identity, so that every view of them survives."""

from collections.abc import Iterable

import torch
from torch import Tensor


def host_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor)


class Parking:
    def __init__(self) -> None:
        self.parked: list[tuple[torch.UntypedStorage, int, Tensor | None]] = []

    def park(self, tensors: Iterable[Tensor], keep_values: bool = True) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if size := storage.nbytes():
                self.parked.append((storage, size, host_copy(_bytes(storage)) if keep_values else None))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Tensors whose values were not kept come back as zeros."""
        while self.parked:
            storage, size, values = self.parked.pop()
            storage.resize_(size)
            if values is None:
                _bytes(storage).zero_()
            else:
                _bytes(storage).copy_(values)


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
