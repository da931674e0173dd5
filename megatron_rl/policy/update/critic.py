"""A second model beside the policy, which predicts values. To an update it is one more stage."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms.advantages import generalised_advantages
from megatron_rl.algorithms.schedule import learning_rate
from megatron_rl.algorithms.skipping import Needs
from megatron_rl.config.schema import Config
from megatron_rl.data.microbatch import Microbatch
from megatron_rl.data.packing import split_by
from megatron_rl.data.sequence import Sequence, without_routes
from megatron_rl.planning.memory import GIB, critic_takes_turns
from megatron_rl.policy.head import HeadInputs
from megatron_rl.policy.optimizer import Optimizer
from megatron_rl.policy.residency import Residency
from megatron_rl.policy.trainer import Learner, Trainer
from megatron_rl.policy.update.stages import Stage


class Critic(Stage):
    """Sets the advantages, and then takes all its updates for the step: they do not depend on the policy's."""

    needs = Needs.EVERYTHING

    def __init__(self, trainer: Trainer, config: Config) -> None:
        super().__init__(trainer)
        self.config = config
        policy = trainer.model
        world = trainer.world
        self.takes_turns = bool(config.critic.offload)
        if world.device.type == "cuda":
            card_gib = torch.cuda.get_device_properties(world.device).total_memory / GIB
            self.takes_turns = world.any(critic_takes_turns(config, policy.architecture, world.size, card_gib))
        self.residencies = [Residency(trainer)]
        with self.on_the_device():
            model = policy.companion(policy.folder, predicts_values=True)
            self.learner = Learner(model, trainer.packer, Optimizer(model.chunks, config.optimizer))
            self.residencies.append(Residency(self.learner))

    @contextmanager
    def on_the_device(self) -> Iterator[None]:
        """Every rank enters this to use the critic. If the two take turns, the policy waits in host memory."""
        if self.takes_turns:
            self.residencies[0].offload()
            for critic in self.residencies[1:]:  # none while it is being built
                critic.onload()
        yield
        if self.takes_turns:
            self.residencies[1].offload()
            self.residencies[0].onload()

    def begin_step(self, step: int) -> None:
        optimizer = self.config.optimizer
        rate = self.config.critic.lr
        scaled = optimizer.changed({"lr": rate, "min_lr": optimizer.min_lr * rate / (optimizer.lr or 1)})
        self.lr = learning_rate(scaled, step, self.config.run.steps)
        self.holds_the_policy = step <= self.config.critic.warmup_steps

    def run(self, sequences: list[Sequence]) -> dict[str, float]:
        unrouted = without_routes(sequences)  # which share their columns with `sequences`
        with self.on_the_device():
            for sequence, values in zip(unrouted, self.learner.score(unrouted, self._values)):
                sequence["old_values"] = values
            for trajectory in split_by(sequences, lambda sequence: sequence.trajectory):
                self._set_advantages(trajectory)
            metrics = self._train(unrouted)
        unexplained, total = (self._variance([part[name] for part in unrouted]) for name in ("advantages", "returns"))
        metrics["critic/explained_variance"] = 1 - unexplained / (total or math.nan)
        metrics["critic/value_mean"] = self.token_mean([sequence["old_values"] for sequence in unrouted])
        if self.config.algorithm.whiten:
            advantages = [sequence["advantages"] for sequence in sequences]
            mean = self.token_mean(advantages)
            deviation = math.sqrt(self._variance(advantages))
            for sequence in sequences:
                sequence["advantages"] = (sequence["advantages"] - mean) / (deviation + 1e-6)
        return metrics

    def _set_advantages(self, trajectory: list[Sequence]) -> None:
        parts = sorted(trajectory, key=lambda part: part.turn_columns["turn_numbers"][0])
        values = np.concatenate([part["old_values"] for part in parts])
        last_tokens = np.cumsum([length for part in parts for length in part.turn_lengths]) - 1
        rewards = np.zeros(len(values))
        rewards[last_tokens] = np.concatenate([part.turn_columns["rewards"] for part in parts])
        whole = generalised_advantages(values, rewards, self.config.algorithm.gamma, self.config.algorithm.lam)
        for part, advantages in zip(parts, np.split(whole, np.cumsum([part.target_count for part in parts])[:-1])):
            part["advantages"] = advantages.astype(np.float32)
            part["returns"] = (advantages + part["old_values"]).astype(np.float32)

    def _train(self, sequences: list[Sequence]) -> dict[str, float]:
        world = self.trainer.world
        norms = []
        minibatches = 1 + int(world.maximum(max((sequence.minibatch for sequence in sequences), default=0)))
        total = torch.zeros((), dtype=torch.float64, device=world.device)

        def loss(microbatch: Microbatch, inputs: HeadInputs) -> Tensor:
            old, returns, scales = inputs.columns(microbatch, ("old_values", "returns", "scales")).values()
            summed = (_value_loss(self._values(inputs), old, returns, self.config.critic.value_clip) * scales).sum()
            total.add_(summed.detach() * (self.trainer.groups.tensor.rank() == 0))
            return summed

        for minibatch in [*range(minibatches)] * self.config.algorithm.passes:
            self.learner.add_gradient([sequence for sequence in sequences if sequence.minibatch == minibatch], loss)
            norms.append(self.learner.optim_step(self.lr))
        return {
            "critic/loss": world.reduce(total).item() / len(norms),
            "critic/grad_norm": sum(norms) / len(norms),
            "critic/skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            "critic/lr": self.lr,
        }

    def _values(self, inputs: HeadInputs) -> Tensor:
        hidden = inputs.hidden.float()
        if hidden.requires_grad:  # each tensor rank has the whole loss, and the backward pass sums over them
            hidden.register_hook(lambda gradient: gradient / self.trainer.groups.tensor.size())
        return hidden @ inputs.weight

    def _variance(self, values: list[np.ndarray]) -> float:
        """The sample variance over all replicas."""
        mean = self.token_mean(values)
        squares = sum(float(np.square(part.astype(np.float64) - mean).sum()) for part in values)
        total, count = self.trainer.groups.sum_over_replicas(squares, sum(map(len, values)))
        return total / max(count - 1, 1)


def _value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
