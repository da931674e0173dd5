"""Views of the null cards' memory as CPU tensors."""

import ctypes
import math
from typing import Any

import torch


def on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def host(value: Any) -> Any:
    """For a CUDA tensor, a CPU tensor on the very same memory. Other values pass through."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not on_gpu(value):
        return value
    if not value.numel() or value._is_zerotensor():
        return torch.zeros((), dtype=value.dtype).expand(value.shape)
    storage = value.untyped_storage()
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(memory.untyped_storage(), value.storage_offset(), value.shape, value.stride())


def stored_bytes(tensor: torch.Tensor) -> int:
    """A broadcast counts once."""
    return tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride()) if stride)
