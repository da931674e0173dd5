"""What the training loop asks of a source of trajectories."""

from megatron_rl.data.batch import Batch, Evaluation


class Source:
    """Every rank calls every method. Rank 0 gets the batches, and the others get None."""

    def collect(self, step: int) -> Batch | None:
        raise NotImplementedError

    def evaluate(self) -> Evaluation | None:
        """A source that cannot sample has no evaluation."""
        return None

    def close(self) -> None:
        """Ends every process that the source started."""
