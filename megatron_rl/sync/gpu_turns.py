"""Whose turn it is on the GPUs, where the trainer and the servers share them."""

import os
from dataclasses import dataclass

import torch

from megatron_rl.config.cuda_settings import ALLOCATOR_VARIABLES, without_expandable_segments
from megatron_rl.policy.residency import Residency
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.servers.pauses import Pauses


@dataclass
class GpuTurns:
    """Every rank calls every method."""

    residency: Residency
    fleet: LeadersWorker[Pauses]
    trainers_turn: bool = True

    def give_to_servers(self, keep_weights: bool) -> None:
        """With `keep_weights` the trainer's weights stay, so that they can be sent."""
        self.trainers_turn = False
        self.residency.offload(keep_weights)
        self.fleet.world.barrier()  # servers allocate on every rank's GPU as soon as rank 0 asks

    def give_to_trainer(self) -> None:
        if not self.trainers_turn:
            self.fleet.ask(Pauses.release_memory)
            self.residency.onload()
            self.trainers_turn = True


def allocate_shareably() -> None:
    """Call before the first allocation of a trainer whose servers will map its memory by CUDA IPC."""
    variable = next((name for name in ALLOCATOR_VARIABLES if name in os.environ), ALLOCATOR_VARIABLES[0])
    settings = os.environ.get(variable, "")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise InputError(f"{variable}: colocated servers cannot share memory with the {backend} back end; remove it")
    if without_expandable_segments(settings) != settings:
        log.warning(f"{variable}: expandable_segments is turned off, since colocated servers cannot work with it")
        torch._C._accelerator_setAllocatorSettings(without_expandable_segments(settings))
