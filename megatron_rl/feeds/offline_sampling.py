"""What takes the place of `LiveSampling` in a job without servers. It imports nothing that only live rollouts need."""

from megatron_rl.data.batch import Batch
from megatron_rl.feeds.feed import Source


class OfflineSampling:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.weights = self.gap = self.gpu_turns = NoServers()

    def close(self) -> None:
        self.source.close()


class NoServers:
    """Without servers there is nothing to sync, to check or to take turns with."""

    def sync(self, version: int) -> None:
        pass

    def check_each_server(self, step: int, batch: Batch | None) -> None:
        pass

    def check_update(self, step: int, metrics: dict[str, float]) -> None:
        pass

    def give_to_trainer(self) -> None:
        pass
