"""Parks tensors in host memory without changing their identity, so that every view of them survives."""

from collections.abc import Iterable

import torch
from torch import Tensor

PIECE_BYTES = 2**28  # pinned allocations are rounded up to a power of two


class HostCopy:
    """The values of a flat tensor, kept in host memory that is pinned if the tensor is on a GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.length = PIECE_BYTES // tensor.itemsize
        self.pieces = [
            torch.empty(piece.shape, dtype=piece.dtype, pin_memory=piece.is_cuda).copy_(piece)
            for piece in tensor.split(self.length)
        ]

    def write_to(self, tensor: Tensor) -> None:
        for target, piece in zip(tensor.split(self.length), self.pieces):
            target.copy_(piece)


class Parking:
    def __init__(self) -> None:
        self.parked: list[tuple[torch.UntypedStorage, int, HostCopy | None]] = []

    def park(self, tensors: Iterable[Tensor], keep_values: bool = True) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if size := storage.nbytes():
                self.parked.append((storage, size, HostCopy(_bytes(storage)) if keep_values else None))
                storage.resize_(0)
        if torch.cuda.is_initialized():
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def restore(self) -> None:
        """Tensors whose values were not kept come back as zeros."""
        while self.parked:
            storage, size, values = self.parked.pop()
            storage.resize_(size)
            if values is None:
                _bytes(storage).zero_()
            else:
                values.write_to(_bytes(storage))


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
