"""Splits Megatron's checkpoint save into its collectives on the default group and a write that a thread can do."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.strategies import torch as upstream
from torch.distributed import checkpoint

from megatron_rl_patches import require_version

require_version("megatron-core")


class DeferredSave(upstream.TorchDistSaveShardedStrategy):
    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path) -> None:
        """The tensors must stay as they are until `write` has returned."""
        by_key, _, _ = upstream._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        self.snapshot, self.folder = upstream.mcore_to_pyt_state_dict(by_key, False), checkpoint_dir

    def write(self, group: dist.ProcessGroup) -> None:
        """`group` spans all ranks and must have no other user meanwhile."""
        planner = upstream.MCoreSavePlanner(
            dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False
        )
        writer = checkpoint.FileSystemWriter(self.folder, per_thread_copy_ahead=0)
        checkpoint.save(self.snapshot, storage_writer=writer, planner=planner, process_group=group)
        self.snapshot = {}
