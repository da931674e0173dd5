"""Records a launch of each compiled form of our own kernels, and holds its PTX to what the kernel's twin wrote."""

import numpy as np
import torch

from tests.null_cuda.host_memory import host, on_gpu
from tests.null_cuda.host_values import HostValues
from tests.null_cuda.ptx.machine import Memory, execute
from tests.null_cuda.triton_twins import OURS

PARTIAL_SUMS = "weight_grads"  # a twin puts the whole sum into the first row
FLOAT32_ERROR = 2e-5  # of sums in another order, and of approximate exponentials and roots


class Recorder(HostValues):
    def __init__(self):
        super().__init__()
        self.launches = {}  # by compiled form

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = super().__torch_dispatch__(operator, types, arguments, keywords)
        if "empty" in operator.__name__ and on_gpu(result) and result.is_floating_point():
            host(result).fill_(torch.nan)  # or it might still hold the right values from an earlier launch
        return result

    def triton_launched(self, name, compiled, arguments, grid):
        self.new = None
        if name.startswith(OURS) and compiled.hash not in self.launches:
            self.new = self.launches[compiled.hash] = Launch(name, compiled, arguments, grid)

    def compute_triton(self, name, arguments):
        super().compute_triton(name, arguments)
        if self.new:
            self.new.expected = {key: host(x).clone() for key, x in self.new.tensors.items()}


class Launch:
    def __init__(self, name, compiled, arguments, grid):
        self.name, self.grid = name, grid
        self.ptx, self.metadata = compiled.asm["ptx"], compiled.metadata
        self.parameters = [_bits(arguments[key]) for key, kind in compiled.src.signature.items() if kind != "constexpr"]
        self.parameters += [0, 0]  # Triton's two scratch buffers
        self.tensors = {key: x for key, x in arguments.items() if on_gpu(x)}
        self.before = {_start(x): _all_bytes(host(x)).clone() for x in self.tensors.values()}

    def check(self, ptx):
        """Raises unless this PTX keeps to the arguments' elements, and leaves in them what the twin did."""
        data = {start: before.clone() for start, before in self.before.items()}
        allowed = {start: torch.zeros_like(before) for start, before in self.before.items()}
        for tensor in self.tensors.values():
            _laid_out_as(tensor, allowed).unsqueeze(-1).view(torch.uint8).fill_(1)
        memory = Memory({start: (data[start].numpy(), allowed[start].numpy()) for start in data})
        execute(ptx, self.metadata, self.grid, self.parameters, memory)
        for key, tensor in self.tensors.items():
            actual, expected = _laid_out_as(tensor, data), self.expected[key]
            if key.endswith(PARTIAL_SUMS):
                actual, expected = actual.sum(0), expected.sum(0)
            assert _agree(actual, expected), f"{key} differs from the twin's"


def _agree(actual, expected):
    """Each value may be rounded the other way. One that is small in its row may be what is left of larger terms."""
    if not expected.is_floating_point():
        return actual.equal(expected)
    size = expected.float().abs()
    limit = torch.finfo(expected.dtype).eps * size + FLOAT32_ERROR * (size + size.nanmean(-1, keepdim=True))
    return bool((((actual.float() - expected.float()).abs() <= limit) | actual.isnan() & expected.isnan()).all())


def _bits(argument):
    if isinstance(argument, float):
        return int(np.float32(argument).view(np.uint32))
    return argument.data_ptr() if on_gpu(argument) else argument


def _start(tensor):
    return tensor.untyped_storage().data_ptr()


def _all_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _laid_out_as(tensor, storages):
    return (
        storages[_start(tensor)].view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    )
