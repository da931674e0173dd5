"""Knows whether the last logged step has a checkpoint, and saves one if it has not."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from megatron_rl.checkpoints.checkpoint_folder import Manifest
from megatron_rl.checkpoints.resume import Origin

if TYPE_CHECKING:
    from megatron_rl.checkpoints.checkpoint import Checkpoints


class Saver:
    def __init__(self, checkpoints: "Checkpoints", origin: Origin, seed: int, load_trainer: Callable[[], None]) -> None:
        """`load_trainer` brings the trainer back to its devices, if colocated servers have them."""
        self.checkpoints, self.origin, self.seed, self.load_trainer = checkpoints, origin, seed, load_trainer
        self.unsaved: Manifest | None = None

    def step_is_logged(self, step: int, prompts_taken: int) -> None:
        updates, dtype = self.checkpoints.optimizer.updates, self.checkpoints.model.dtype
        self.unsaved = Manifest(step, updates, prompts_taken, self.seed, self.origin.fingerprint, dtype)

    def save(self) -> None:
        """Does nothing if the step is saved already, or if a later one has begun to change the weights."""
        manifest, self.unsaved = self.unsaved, None
        if manifest and manifest.optimizer_updates == self.checkpoints.optimizer.updates:
            self.load_trainer()
            self.checkpoints.save(manifest, self.origin.up_to(manifest.step))
