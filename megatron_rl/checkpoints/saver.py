"""Knows whether the last logged step has a checkpoint, and saves one if it has not."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_rl.checkpoints.best import BestStep
from megatron_rl.checkpoints.checkpoint_folder import Manifest
from megatron_rl.checkpoints.resume import Origin
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import UsedPrompts

if TYPE_CHECKING:
    from megatron_rl.checkpoints.checkpoint import Checkpoints


class Saver:
    def __init__(self, checkpoints: "Checkpoints", origin: Origin, config: Config, prepare: Callable[[], None]) -> None:
        """Every rank calls `prepare` before a save."""
        self.checkpoints, self.origin, self.config, self.prepare = checkpoints, origin, config, prepare
        self.best, self.is_best = BestStep(config.checkpoint, checkpoints.root), False
        self.unsaved: Manifest | None = None

    def is_due(self, step: int, history: list[dict[str, Any]]) -> bool:
        """Every rank calls this once after each step. Only rank 0 has the history of the metrics."""
        settings = self.config.checkpoint
        if settings.keep_best:
            self.is_best = self.checkpoints.world.broadcast(self.best.takes_the_lead(history))
        is_last = step == self.config.run.steps and bool(settings.every or settings.keep_best)
        return self.is_best or is_last or bool(settings.every and step % settings.every == 0)

    def step_is_logged(self, step: int, used: UsedPrompts) -> None:
        self.is_best = False
        updates, dtype = self.checkpoints.optimizer.updates, self.checkpoints.model.dtype
        self.unsaved = Manifest(
            step,
            updates,
            used.taken,
            self.config.run.seed,
            self.origin.fingerprint,
            dtype,
            prompts_ahead=list(used.ahead),
        )

    def save(self) -> None:
        """Does nothing if the step is saved already, or if a later one has begun to change the weights."""
        manifest, self.unsaved = self.unsaved, None
        if manifest and manifest.optimizer_updates == self.checkpoints.optimizer.updates:
            self.prepare()
            self.checkpoints.save(manifest, self.origin.up_to(manifest.step), self.is_best)
