"""What takes the place of `LiveSampling` in a replay. It imports nothing that only live rollouts need."""

from megatron_rl.data.batch import Batch
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.rollout.replay import Replay


class ReplaySampling:
    def __init__(self, file: RolloutFile | None) -> None:
        """Only rank 0 has the file."""
        self.source = Replay(file)
        self.weights = self.gap = self.gpu_turns = _NoServers()

    def close(self) -> None:
        self.source.close()


class _NoServers:
    """Without servers there is nothing to sync, to check or to take turns with."""

    def sync(self, version: int) -> None:
        pass

    def check_each_server(self, step: int, batch: Batch | None) -> None:
        pass

    def check_update(self, step: int, gap: float, staleness: float) -> None:
        pass

    def give_to_trainer(self) -> None:
        pass
