"""A run in which the weights no longer change must not end as a success, nor take a week to end."""

from megatron_rl.policy.trainer import Trainer
from megatron_rl.runtime.errors import RunError, counted

MAX_STEPS_WITHOUT_UPDATE = 10


class Progress:
    def __init__(self, trainer: Trainer, resumed_step: int, last_step: int) -> None:
        self.optimizer = trainer.optimizer
        self.resumed_step = resumed_step
        self.last_step = last_step
        self.updates = self.optimizer.updates
        self.last_step_that_updated = resumed_step

    def require(self, step: int) -> None:
        """Call after every step."""
        if self.optimizer.updates > self.updates:
            self.updates = self.optimizer.updates
            self.last_step_that_updated = step
        idle_steps = step - self.last_step_that_updated
        idle_since_launch = idle_steps > 0 and self.last_step_that_updated == self.resumed_step
        nothing_trained = self.updates == 0 or idle_since_launch
        if idle_steps >= MAX_STEPS_WITHOUT_UPDATE or (step == self.last_step and nothing_trained):
            raise RunError(
                f"every update of the last {counted(idle_steps or step, 'step')} was skipped, since its gradient was "
                "not finite, so nothing was trained. "
                "Look for NaN or overflow in algorithm.loss_fn, and for huge rewards"
            )
