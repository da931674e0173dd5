"""A model's earlier weights, kept in host memory and swapped into its own, so that they take no room on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from megatron_rl.policy.host_memory import HostCopy

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


class FrozenWeights:
    def __init__(self, model: "Model") -> None:
        """Copies the parameters that the model has now. Its buffers never change, and so need no copy."""
        self.model = model
        self.frozen = self._copy()

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self.model.settle_weights()
        current = self._copy()
        self._write(self.frozen)
        try:
            yield
        finally:
            self._write(current)

    def _copy(self) -> list[HostCopy]:
        return [HostCopy(buffer.param_data) for buffer in self.model.flat_buffers]

    def _write(self, copies: list[HostCopy]) -> None:
        for buffer, copy in zip(self.model.flat_buffers, copies):
            copy.write_to(buffer.param_data)
