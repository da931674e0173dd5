"""What the training loop asks of a source of trajectories."""

from typing import TYPE_CHECKING

from megatron_rl.data.batch import Batch

if TYPE_CHECKING:
    from megatron_rl.policy.engine import Engine


class Source:
    """Every rank calls every method. Only rank 0 gets batches. The defaults suit a source with no servers."""

    def connect(self, engine: "Engine") -> None:
        """Waits until the samplers can take this engine's weights."""

    def collect(self, step: int) -> Batch | None:
        raise NotImplementedError

    def evaluate(self, step: int) -> Batch | None:
        return None

    def sync(self, version: int) -> None:
        """Gives the samplers the weights after `version` steps."""

    def verify(self, step: int, gap: float, staleness: float) -> None:
        """Stops the run if trainer and samplers hold different models."""

    def hand_devices_to_trainer(self) -> None:
        """Matters only where servers share them."""

    def close(self) -> None:
        """Ends every process that the source started."""
