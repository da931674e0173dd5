"""Trajectories from SGLang servers, as the trainer's ranks see them."""

from collections.abc import Callable
from concurrent.futures import Future

from megatron_rl.data.batch import Batch, Evaluation, GapSamples
from megatron_rl.feeds.feed import Source
from megatron_rl.feeds.rollout_process import RolloutProcess
from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime.errors import RolloutFailed, RunError
from megatron_rl.servers.fleet import NeedsWeights


class LiveRollouts(Source):
    """Only the trainer's ranks can send weights. So when a server lacks them in the middle of sampling, the rollout
    process answers with NeedsWeights and goes on working, while the ranks sync and then ask the same again.
    """

    def __init__(
        self, process: RolloutProcess, send_weights_again: Callable[[], None], while_waiting: Callable[[], None]
    ) -> None:
        self.while_waiting = while_waiting
        self.process = process
        self.service = process.service
        self.send_weights_again = send_weights_again

    def collect(self, step: int) -> Batch | None:
        return self._sample(lambda: self.service.call(RolloutService.collect, step))

    def evaluate(self) -> Evaluation | None:
        return self._sample(lambda: self.service.call(RolloutService.evaluate))

    def probe(self) -> GapSamples | None:
        """A few tokens that each server samples now."""
        return self._sample(lambda: self.service.call(RolloutService.probe))

    def close(self) -> None:
        self.process.close()

    def _sample[T](self, start: Callable[[], Future[T]]) -> T | None:
        while True:
            try:
                return self.service.ask_and_meanwhile(start, self.while_waiting)
            except NeedsWeights:
                self.send_weights_again()
            except RolloutFailed:
                raise
            except RunError as error:  # the trainer is sound, so the last step can still be saved
                raise RolloutFailed(str(error)) from None
