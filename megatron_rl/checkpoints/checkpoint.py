"""Saves and loads a trainer with Megatron's distributed checkpointing, in a form that fits any layout."""

import shutil
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from megatron_rl.checkpoints import checkpoint_folder
from megatron_rl.checkpoints.checkpoint_folder import Manifest
from megatron_rl.config.schema import CheckpointConfig
from megatron_rl.models.hf_folder import copy_companions
from megatron_rl.policy.builder import named_weights
from megatron_rl.policy.trainer import Trainer
from megatron_rl.runtime.world import in_thread
from megatron_rl_patches.megatron_save import DeferredSave


class Checkpoints:
    def __init__(self, trainer: Trainer, root: Path, settings: CheckpointConfig) -> None:
        self.model, self.optimizer, self.world = trainer.model, trainer.optimizer, trainer.world
        self.root, self.settings = root, settings
        self.writer_group = self.world.new_control_group()
        self.pending: Future[Any] | None = None

    def load(self, folder: Path, manifest: Manifest) -> None:
        self.model.settle_weights()
        self.optimizer.set_update_count(manifest.optimizer_updates)
        state = dist_checkpointing.load(self._sharded_state(loading=True), str(folder))
        with torch.no_grad():
            for index, chunk in enumerate(self.model.chunks):
                for name, values in named_weights(chunk).items():
                    values.copy_(state[f"model{index}"][name])
        for index, part in enumerate(self.optimizer.parts):
            part.load_parameter_state_from_fully_reshardable(state[f"optimizer{index}"])

    def save(self, manifest: Manifest, digests: dict[str, str] | None = None) -> None:
        self.wait()
        folder = checkpoint_folder.partial_folder(self.root, manifest.step)
        if self.world.is_leader:
            shutil.rmtree(folder, ignore_errors=True)
            copy_companions(self.model.folder, folder / "model", self.model.dtype)
            checkpoint_folder.write_origin(folder, manifest, digests or {})
        self.world.barrier()
        self.model.settle_weights()
        self.optimizer.set_update_count(self.optimizer.updates)
        strategy = DeferredSave()
        dist_checkpointing.save(self._sharded_state(loading=False), str(folder), strategy)

        def write_files() -> None:
            strategy.write(self.writer_group)
            if self.world.is_leader:
                self.model.folder_form.save(folder / "model", self.model.dtype)
            own = {file.name: checkpoint_folder.checksum(file) for file in folder.glob(f"__{self.world.rank}_*")}
            checksums = [own] * self.world.size
            dist.all_gather_object(checksums, own, self.writer_group)
            if self.world.is_leader:
                manifest.files = {name: value for part in checksums for name, value in part.items()}
                checkpoint_folder.publish(self.root, manifest, self.settings.keep)

        self.pending = in_thread(write_files)
        if not self.settings.background:
            self.wait()

    def raise_failure(self) -> None:
        """Of a background write, without waiting for it."""
        if self.pending and self.pending.done():
            self.pending.result()

    def wait(self) -> None:
        if pending := self.pending:
            self.world.on_leader(pending.result)
            pending.result()
        self.pending = None

    def close(self) -> None:
        self.wait()
        dist.destroy_process_group(self.writer_group)

    def _sharded_state(self, loading: bool) -> dict[str, Any]:
        """Tensors only: hyperparameters come from the config, and their layout differs with expert parallelism."""
        metadata = {
            "non_homogeneous_layers": True,  # a key for each layer, so that export can read one at a time
            "distrib_optim_fully_reshardable_mem_efficient": True,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        models = {}
        for index, chunk in enumerate(self.model.chunks):
            shards = chunk.module.sharded_state_dict(metadata=metadata)
            models[f"model{index}"] = {name: shard for name, shard in shards.items() if "_extra_state" not in name}
        optimizers = {
            f"optimizer{index}": part.sharded_param_state_fully_reshardable(models, loading, metadata) or {}
            for index, part in enumerate(self.optimizer.parts)
        }
        return models | optimizers
