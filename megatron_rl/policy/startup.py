"""Starts an engine. Megatron is imported only here, once the device is known."""

from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.config.schema import AdamConfig, ModelConfig, ParallelConfig, TrainConfig
from megatron_rl.policy.backend import prepare_backend
from megatron_rl.runtime.world import World

if TYPE_CHECKING:
    from megatron_rl.policy.engine import Engine


def start_engine(
    world: World,
    folder: Path,
    model: ModelConfig,
    parallel: ParallelConfig,
    train: TrainConfig,
    adam: AdamConfig,
    temperature: float,
) -> "Engine":
    backend = prepare_backend(model, world.device)
    from megatron_rl.policy.engine import Engine

    return Engine(world, backend, folder, model, parallel, train, adam, temperature)
