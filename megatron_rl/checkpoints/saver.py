"""Knows whether the last logged step has a checkpoint, and saves one if it has not."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from megatron_rl.checkpoints.checkpoint_folder import Manifest
from megatron_rl.checkpoints.resume import Origin
from megatron_rl.data.batch import UsedPrompts

if TYPE_CHECKING:
    from megatron_rl.checkpoints.checkpoint import Checkpoints


class Saver:
    def __init__(self, checkpoints: "Checkpoints", origin: Origin, seed: int, prepare: Callable[[], None]) -> None:
        """Every rank calls `prepare` before a save."""
        self.checkpoints, self.origin, self.seed, self.prepare = checkpoints, origin, seed, prepare
        self.unsaved: Manifest | None = None

    def step_is_logged(self, step: int, used: UsedPrompts) -> None:
        updates, dtype = self.checkpoints.optimizer.updates, self.checkpoints.model.dtype
        self.unsaved = Manifest(
            step, updates, used.taken, self.seed, self.origin.fingerprint, dtype, prompts_ahead=list(used.ahead)
        )

    def save(self) -> None:
        """Does nothing if the step is saved already, or if a later one has begun to change the weights."""
        manifest, self.unsaved = self.unsaved, None
        if manifest and manifest.optimizer_updates == self.checkpoints.optimizer.updates:
            self.prepare()
            self.checkpoints.save(manifest, self.origin.up_to(manifest.step))
