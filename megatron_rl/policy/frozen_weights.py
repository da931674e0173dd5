"""A model's earlier weights, kept in host memory and swapped into its own, so that they take no room on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from megatron_rl.policy.host_memory import HostCopy

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


class FrozenWeights:
    def __init__(self, model: "Model") -> None:
        """Copies the parameters that the model has now. Its buffers never change, and so need no copy."""
        self.model = model
        self.frozen = [HostCopy(buffer.param_data) for buffer in model.flat_buffers]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Only while there is no gradient: the current weights wait in its buffers, and so never leave the device."""
        self.model.settle_weights()
        buffers = self.model.flat_buffers
        for buffer, frozen in zip(buffers, self.frozen):
            _spare_room(buffer).copy_(buffer.param_data)
            frozen.write_to(buffer.param_data)
        try:
            yield
        finally:
            for buffer in buffers:
                buffer.param_data.copy_(_spare_room(buffer))
                _spare_room(buffer).zero_()


def _spare_room(buffer: Any) -> Tensor:
    return buffer.grad_data.view(buffer.param_data.dtype)[: len(buffer.param_data)]
