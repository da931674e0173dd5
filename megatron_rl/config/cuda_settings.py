"""Process-wide CUDA settings on which a trainer and its servers have different needs."""

import logging
import os
import re

from megatron_rl.config.schema import ParallelConfig
from megatron_rl.runtime.errors import InputError

log = logging.getLogger("megatron_rl")
MAX_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads the first that is set
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")


def needs_ordered_launches(parallel: ParallelConfig) -> bool:
    """Megatron overlaps a collective with a product only if they start in the order given."""
    return parallel.tensor > 1 or parallel.context > 1


def order_kernel_launches(parallel: ParallelConfig) -> None:
    """Call before CUDA starts."""
    if needs_ordered_launches(parallel):
        os.environ.setdefault(MAX_CONNECTIONS, "1")


def without_expandable_segments(settings: str) -> str:
    return _EXPANDABLE.sub("expandable_segments:False", settings)


def allocate_shareably() -> None:
    """Call before the first allocation of a trainer whose servers will map its memory by CUDA IPC."""
    import torch

    variable = next((name for name in ALLOCATOR_VARIABLES if name in os.environ), ALLOCATOR_VARIABLES[0])
    settings = os.environ.get(variable, "")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise InputError(f"{variable}: colocated servers cannot share memory with the {backend} back end; remove it")
    if _EXPANDABLE.search(settings):
        log.warning(f"{variable}: expandable_segments is turned off, since colocated servers cannot work with it")
        torch._C._accelerator_setAllocatorSettings(without_expandable_segments(settings))
