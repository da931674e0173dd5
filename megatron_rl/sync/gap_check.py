"""Makes sure that the trainer and the servers hold the same model, by comparing their logprobs of sampled tokens."""

from dataclasses import replace

import numpy as np

from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Batch, GapSamples
from megatron_rl.data.columns.token_sets import UNTRUNCATED
from megatron_rl.policy.trainer import Trainer
from megatron_rl.runtime.errors import RolloutFailed, RunError


class GapCheck:
    """Every rank calls every method."""

    def __init__(self, trainer: Trainer, config: Config) -> None:
        self.trainer = trainer
        self.limit = config.logprob_gap_limit
        self.precision = "FP8" if config.server.in_fp8 else f"{config.model.dtype}, unquantised"

    def check_each_server(self, step: int, batch: Batch | None) -> None:
        """Comes before the update, which may skip all of a server's turns, and so the last step can still be saved."""
        for server, gap in self.gaps(batch.gap_samples if batch else None).items():
            if not gap <= self.limit:
                raise RolloutFailed(self._diagnosis(server, gap, step))

    def check(self, step: int, gap: float) -> None:
        """For a gap that was measured on the step's own weights."""
        if not gap <= self.limit:
            raise RunError(self._diagnosis("the samplers", gap, step))

    def gaps(self, samples: GapSamples | None) -> dict[str, float]:
        """Each server's mean absolute difference from the trainer's logprobs. Only rank 0 passes samples."""
        groups = self.trainer.groups
        by_server: GapSamples = self.trainer.world.broadcast(samples)
        share = list(by_server)[groups.replica :: groups.replicas]
        sequences = [sequence for server in share for sequence in by_server[server]]
        for sequence, logprobs in zip(sequences, self.trainer.logprobs(sequences)):
            sequence["gap"] = np.abs(logprobs - sequence["sampler_logprobs"])
        # Where one token is kept, any two models agree. So truncated samples are compared over all tokens too.
        if any(UNTRUNCATED in sequence for of_a_server in by_server.values() for sequence in of_a_server):
            without_sets = [replace(sequence, token_columns={}) for sequence in sequences]
            for sequence, logprobs in zip(sequences, self.trainer.logprobs(without_sets)):
                sequence["gap"] = np.maximum(sequence["gap"], np.abs(logprobs - sequence[UNTRUNCATED]))
        gaps = {server: float(np.concatenate([s["gap"] for s in by_server[server]]).mean()) for server in share}
        return {server: gap for part in self.trainer.world.all_gather(gaps) for server, gap in part.items()}

    def _diagnosis(self, sampler: str, gap: float, step: int) -> str:
        return (
            f"the trainer and {sampler} hold different models: the logprob gap is {gap:.3g} at step {step}, over the "
            f"limit of {self.limit:g}. Check that the servers run the architecture and config of model.path in "
            f"{self.precision}, and that nothing else updates them. SGLang ignores weight "
            "names that it does not know. If the gap is expected, raise rollout.max_logprob_gap"
        )
