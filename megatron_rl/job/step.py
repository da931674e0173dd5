"""The trainer's part of a step: from rank 0's batch to new weights and the step's metrics on every rank."""

import time
from contextlib import nullcontext
from pathlib import Path

import torch

from megatron_rl.algorithms.minibatches import training_sequences
from megatron_rl.algorithms.schedule import learning_rate
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Batch
from megatron_rl.policy.trainer import Trainer
from megatron_rl.policy.update import Update
from megatron_rl.runtime import log
from megatron_rl.tracking import performance


class TrainingStep:
    def __init__(self, trainer: Trainer, config: Config) -> None:
        """Make it before a checkpoint is loaded: the KL reference is the weights that the trainer has now."""
        self.trainer = trainer
        self.config = config
        self.critic = None
        if config.algorithm.has_critic:
            from megatron_rl.policy.update.critic import Critic  # imports Megatron, which the trainer has readied

            self.critic = Critic(trainer, config)
        self.update = Update.of(
            trainer, config.algorithm, config.train.skip_zero_gradient, self.critic, config.kind.has_sampler
        )
        self.told_of_sharing = False

    def __call__(self, step: int, batch: Batch | None) -> dict[str, float]:
        config = self.config
        started = time.perf_counter()
        torch.manual_seed((config.run.seed + step * 1_000_003) % 2**63)  # a user's loss may draw random numbers
        trace_file = Path(config.run.dir, "profiles", f"step-{step}-rank-{self.trainer.world.rank}.json")
        with performance.trace(trace_file) if step in config.train.profile_steps else nullcontext():
            sequences = training_sequences(batch.trajectories, config.algorithm) if batch else None
            metrics = self.update.train(sequences, learning_rate(config.optimizer, step, config.run.steps), step)
        seconds = time.perf_counter() - started

        metrics = self.trainer.world.broadcast(batch.metrics if batch else None) | metrics
        metrics |= performance.update_performance(self.trainer, seconds)
        expects_sharing = config.train.share_prefixes and config.kind.has_sampler
        if expects_sharing and not metrics["perf/shared_token_fraction"] and not self.told_of_sharing:
            self.told_of_sharing = True
            log.info(f"step {step}: sharing prefixes would save under 5% of the tokens, so sequences are packed flat")
        return metrics | {"perf/tokens_per_second": metrics["rollout/tokens"] / seconds}
