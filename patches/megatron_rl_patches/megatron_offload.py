"""Keeps Megatron's offloaded optimizer from holding the state of all data-parallel ranks in each one's host memory."""

from megatron.core import optimizer as upstream
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

from megatron_rl_patches import require_version


def install() -> None:
    require_version("megatron-core")
    upstream.HybridDeviceOptimizer = SettingsOnly


class SettingsOnly(HybridDeviceOptimizer):
    """The distributed optimizer reads this one's groups and settings, and builds another for its own shard.

    Upstream would first pin a float32 copy of the unsharded weights, which torch's allocator would then keep.
    """

    def _init_sub_optimizers(self) -> None:
        pass
