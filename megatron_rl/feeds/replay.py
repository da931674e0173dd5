"""Trajectories from a rollout file. Imports nothing that a live rollout needs."""

from megatron_rl.data.batch import Batch, sample_metrics
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.feeds.feed import Source


class Replay(Source):
    def __init__(self, file: RolloutFile | None) -> None:
        """Only rank 0 has the file."""
        self.file = file

    def collect(self, step: int) -> Batch | None:
        if not self.file:
            return None
        trajectories = self.file.read(step)
        return Batch(trajectories, sample_metrics(trajectories, step))
