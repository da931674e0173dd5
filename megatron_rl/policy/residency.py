"""Moves a trainer off its device and back, so that colocated servers can use the memory in between."""

from typing import TYPE_CHECKING

from megatron_rl.policy.host_memory import Parking

if TYPE_CHECKING:
    from megatron_rl.policy.trainer import Learner


class Residency:
    def __init__(self, trainer: "Learner") -> None:
        self.model = trainer.model
        self.optimizer = trainer.optimizer
        self.parked_state = Parking()
        self.parked_weights = Parking()

    def offload(self, keep_weights: bool = False) -> None:
        """Call between optimizer steps. With `keep_weights` the weights stay on the device, or come back to it."""
        self.model.settle_weights()
        weights = self.model.weight_tensors
        self.parked_state.park((buffer.grad_data for buffer in self.model.flat_buffers), keep_values=False)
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
