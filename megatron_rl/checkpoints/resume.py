"""Finds the checkpoint that a launch goes on from, and makes sure that it belongs to this launch."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.checkpoints import checkpoint_folder
from megatron_rl.checkpoints.checkpoint_folder import Manifest
from megatron_rl.config.schema import Config
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.lora import lora_for
from megatron_rl.models.weight_files import WeightFiles
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.files import read_mapping
from megatron_rl.runtime.world import World

log = logging.getLogger("megatron_rl")
OTHER_MODEL = (
    "is from another model than model.path. Point model.path at the weights that the run started from, or choose "
    "another run.dir; to go on from the checkpoint in a new run, export it and name that folder as model.path"
)
EVERY_WEIGHT = "every weight"
CHANGES = {  # a digest's name -> its name in run.accept_changes, and what it covers
    "prompts": ("data", "data.train: the rows that are trained on, their order or their weights have changed"),
    "rollouts": ("data", "rollout.replay: the steps that were already trained have changed"),
    "template": (
        "template",
        "the chat template, its arguments or date, the system prompt or the tokenizer has changed",
    ),
}


@dataclass
class Origin:
    """Digests of what a run trains on. Only rank 0 knows more than the model's."""

    fingerprint: str
    digests: dict[str, str]
    replay: RolloutFile | None

    def up_to(self, step: int) -> dict[str, str]:
        return self.digests | (self.replay.digests(step) if self.replay else {})


def weight_digests(config: Config, world: World, files: WeightFiles) -> dict[str, str]:
    """Reads and checks all the weights, unless the newest checkpoint has seen these very files."""
    stamp, known = None, {}
    if world.is_leader:
        stamp = files.stamp()
        for folder in checkpoint_folder.complete_checkpoints(Path(config.run.dir, "checkpoints"))[-1:]:
            with contextlib.suppress(InputError):  # `find_checkpoint` will say that it is damaged
                known = read_mapping(folder / checkpoint_folder.ORIGIN)
    stamp, digest = world.broadcast((stamp, known.get("weights") if known.get("weight_files") == stamp else None))
    return {"weights": digest or files.verify(world), "weight_files": stamp}


def trained_part(config: Config, model: Architecture) -> str:
    """What a checkpoint holds, in words that must stay the same."""
    if not config.model.lora:
        return EVERY_WEIGHT
    lora = lora_for(config.model.lora, model)
    return f"adapters of rank {lora.rank} and alpha {lora.alpha:g} on {', '.join(lora.targets)}"


def find_checkpoint(config: Config, world: World, origin: Origin) -> tuple[Path, Manifest] | None:
    """The newest complete one, verified before anything in the run folder changes."""
    root, found = Path(config.run.dir, "checkpoints"), None
    if world.is_leader:
        for leftover in checkpoint_folder.half_written(root):
            log.warning(f"passing over {leftover}, which is a half-written checkpoint")
        if complete := checkpoint_folder.complete_checkpoints(root):
            found = complete[-1], checkpoint_folder.read_manifest(complete[-1])
    if found := world.broadcast(found):
        folder, manifest = found
        if manifest.model != origin.fingerprint:
            raise InputError(f"run.dir: {folder} {OTHER_MODEL}")
        if manifest.step > config.run.steps:
            raise InputError(f"run.steps: {folder} is already past step {config.run.steps}; raise it")
        if manifest.seed != config.run.seed:
            log.warning(f"run.seed was {manifest.seed}, so the prompts of this epoch come in another order")
        checkpoint_folder.verify(folder, manifest, world.rank, world.size)
        world.barrier()
        if world.is_leader:
            _compare(config, folder, checkpoint_folder.read_origin(folder, manifest), origin.up_to(manifest.step))
    world.barrier()
    return found


def _compare(config: Config, folder: Path, then: dict[str, Any], now: dict[str, str]) -> None:
    # A digest that the checkpoint lacks is taken on trust. "rollouts/COLUMN" counts as "rollouts".
    changed = {name.partition("/")[0] for name in now if then.get(name, now[name]) != now[name]}
    if "weights" not in then:
        log.info(f"{folder} is from a release that did not record its data and template, so they are taken on trust")
    if (trained := then.get("trained", EVERY_WEIGHT)) != now["trained"]:
        raise InputError(
            f"model.lora: {folder} has trained {trained[:200]}, and this launch would train {now['trained'][:200]}; "
            "restore the setting, or export the checkpoint and start a new run from it"
        )
    if "weights" in changed:
        raise InputError(f"run.dir: {folder} {OTHER_MODEL}")
    changes = [CHANGES[name] for name in CHANGES if name in changed]
    if any(kind not in config.run.accept_changes for kind, _ in changes):
        accepted = ", ".join(kind for kind, _ in changes)
        raise InputError(
            "".join(f"{change} since {folder} was saved. " for _, change in changes)
            + f"Restore that, choose another run.dir, or go on deliberately with run.accept_changes=[{accepted}]"
        )
    for _, change in changes:
        log.warning(f"{change} since {folder} was saved; going on, as run.accept_changes allows")
