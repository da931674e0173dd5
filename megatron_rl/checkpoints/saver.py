"""Knows whether the last logged step has a checkpoint, and saves one if it has not."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_rl.checkpoints.best import BestStep
from megatron_rl.checkpoints.checkpoint_folder import Manifest
from megatron_rl.checkpoints.origin import Origin
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import UsedPrompts

if TYPE_CHECKING:
    from megatron_rl.checkpoints.checkpoint import Checkpoints


class Saver:
    def __init__(self, checkpoints: "Checkpoints", origin: Origin, config: Config, prepare: Callable[[], None]) -> None:
        """Every rank calls `prepare` before a save."""
        self.checkpoints = checkpoints
        self.origin = origin
        self.config = config
        self.prepare = prepare
        self.best = BestStep(config.checkpoint, checkpoints.root, origin)
        self.unsaved: Manifest | None = None

    def is_due(self, step: int) -> bool:
        settings = self.config.checkpoint
        is_last = step == self.config.run.steps and bool(settings.every or settings.keep_best)
        return is_last or bool(settings.every and step % settings.every == 0)

    def keep_if_best(self, step: int, history: list[dict[str, Any]]) -> None:
        """Every rank calls this once the step's metrics are complete. Only rank 0 has their history."""
        if not self.config.checkpoint.keep_best or step == 0:  # the starting weights do not compete
            return
        if not self.checkpoints.world.broadcast(self.best.takes_the_lead(history)):
            return
        if self.unsaved:
            self.save(is_best=True)
        else:
            self.checkpoints.wait()
            self.checkpoints.world.on_leader(self.best.link)

    def step_is_logged(self, step: int, used: UsedPrompts) -> None:
        updates = self.checkpoints.optimizer.updates
        dtype = self.checkpoints.model.dtype
        self.unsaved = Manifest(
            step,
            updates,
            used.taken,
            self.config.run.seed,
            self.origin.fingerprint,
            dtype,
            prompts_ahead=list(used.ahead),
            prompts_passed_over=list(used.passed_over),
        )

    def save(self, is_best: bool = False) -> None:
        """Does nothing if the step is saved already, or if a later one has begun to change the weights."""
        manifest = self.unsaved
        self.unsaved = None
        if manifest and manifest.optimizer_updates == self.checkpoints.optimizer.updates:
            self.prepare()
            self.checkpoints.save(manifest, self.origin.at(manifest.step), is_best)
