"""Keeps Megatron's offloaded optimizer from holding the state of all data-parallel ranks in each one's host memory."""

from typing import Any

import torch
from megatron.core import optimizer as upstream
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from megatron_rl_patches import require_version

_upstream_set_state = DistributedOptimizer._set_main_param_and_optimizer_states


def install() -> None:
    require_version("megatron-core")
    upstream.HybridDeviceOptimizer = SettingsOnly
    DistributedOptimizer._set_main_param_and_optimizer_states = set_state


class SettingsOnly(HybridDeviceOptimizer):
    """The distributed optimizer reads this one's groups and settings, and builds another for its own shard.

    Upstream would first pin a float32 copy of the unsharded weights, which torch's allocator would then keep.
    """

    def _init_sub_optimizers(self) -> None:
        pass


def set_state(self: Any, model_param: torch.Tensor, tensors: dict[str, torch.Tensor]) -> None:
    """Upstream keeps the loaded tensors themselves, which are views of the unsharded state and so keep it alive."""
    if not isinstance(self.optimizer, HybridDeviceOptimizer):
        _upstream_set_state(self, model_param, tensors)
        return
    held = self._get_main_param_and_optimizer_states(model_param)
    for key, values in tensors.items():
        held[key].copy_(values)
