"""Puts a trainer together. Megatron is imported only here, once the device is known."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megatron_rl.config.schema import AdamConfig, ModelConfig, ParallelConfig, TrainConfig
from megatron_rl.kernels.attention import check_attention
from megatron_rl.kernels.delta_rule import check_delta_net
from megatron_rl.kernels.head import check_row_kernels
from megatron_rl.models.families import read_architecture
from megatron_rl.policy.backend import prepare_backend
from megatron_rl.policy.packer import Packer
from megatron_rl.runtime.world import World

if TYPE_CHECKING:
    from megatron_rl.policy.trainer import Trainer


def start_trainer(
    world: World,
    folder: Path,
    settings: ModelConfig,
    parallel: ParallelConfig,
    train: TrainConfig,
    adam: AdamConfig,
    temperature: float,
) -> "Trainer":
    """Also starts the process groups, which `trainer.groups.close()` ends."""
    backend = prepare_backend(settings, world.device)
    from megatron_rl.policy.groups import ProcessGroups
    from megatron_rl.policy.head import LogprobHead
    from megatron_rl.policy.model import Model
    from megatron_rl.policy.optimizer import Optimizer, check_optimizer
    from megatron_rl.policy.trainer import Trainer

    if world.device.type == "cuda":
        from megatron_rl.kernels import rows_triton

        check_row_kernels(rows_triton, world.device)
        architecture, dtype = read_architecture(folder), getattr(torch, settings.dtype)
        gathers_keys = train.share_prefixes or parallel.context > 1
        check_attention(world.device, dtype, architecture.attention.head_size, gathers_keys)
        if architecture.delta_net:
            check_delta_net(world.device, dtype, architecture.delta_net)

    check_optimizer(adam, world.device)
    groups = ProcessGroups(world, parallel)
    model = Model(groups, backend, folder, settings, train)
    head = LogprobHead(groups, model.architecture.vocab_size, temperature, train)
    return Trainer(model, head, Packer(model, train), Optimizer(model.chunks, adam))
