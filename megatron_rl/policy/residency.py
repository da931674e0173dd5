"""Moves a trainer off its device and back, so that colocated servers or another model can use the memory in between.

A parked tensor keeps its identity, so that every view of it survives.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_rl.policy.trainer import Learner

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


class Residency:
    def __init__(self, trainer: Learner) -> None:
        self.trainer = trainer
        self.model = trainer.model
        self.optimizer = trainer.optimizer
        self.parked_state = Parking()
        self.parked_weights = Parking()

    def offload(self, keep_weights: bool = False) -> None:
        """With `keep_weights` the weights stay on the device, or come back to it."""
        self.model.settle_weights()
        weights = self.model.weight_tensors
        gradients = (buffer.grad_data for buffer in self.model.flat_buffers)
        self.parked_state.park(gradients, keep_values=self.trainer.has_gradient)
        # float32 weights are their own masters, so they are among the optimizer's tensors too.
        weight_storages = {values.untyped_storage()._cdata for values in weights}
        state = [] if self.optimizer.offloaded else self.optimizer.state_tensors()
        self.parked_state.park(tensor for tensor in state if tensor.untyped_storage()._cdata not in weight_storages)
        if keep_weights:
            self.parked_weights.restore()
        else:
            self.parked_weights.park(weights)

    def onload(self) -> None:
        self.parked_weights.restore()
        self.parked_state.restore()
