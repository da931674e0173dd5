"""Launches Triton kernels on tiles of rows, at a fraction of the host time that Triton's own call takes.

A tile's size depends only on the model, so that no new length compiles anew.
"""

from typing import Any

import torch
from torch import Tensor

type Grid = tuple[int, int, int]

ALIGNMENT = 16  # Triton compiles another form for a tensor that does not start at a multiple of so many bytes
NO_HOOKS = (None, None, None)  # for Triton's own profiler: their argument, and those before and after the launch
TILE_VALUES = 4096
VALUES_PER_WARP = 512
# A kernel that also sums a weight's gradient runs so many programs, two for each of an H100's multiprocessors.
SUMMING_PROGRAMS = 264


def tile(width: int) -> dict[str, int]:
    """A kernel's keywords for whole rows of this width."""
    block = 1 << (width - 1).bit_length()
    rows = max(TILE_VALUES // block, 1)
    return {"WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": min(rows * block // VALUES_PER_WARP, 32)}


class Launcher:
    """A kernel with its constants, which must be its last parameters.

    Triton examines every argument and option at each call to find the compiled form. With the constants fixed, and no
    integer specialised, that form depends only on the tensors, so it is remembered by those.
    """

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self.kernel = kernel
        self.constants = constants
        self.values = [constants[name] for name in kernel.arg_names if name in constants]
        self.forms: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        """The first argument is a tensor."""
        device = arguments[0].get_device()
        key = (device, *[(x.dtype, x.data_ptr() % ALIGNMENT) if isinstance(x, Tensor) else type(x) for x in arguments])
        if (compiled := self.forms.get(key)) is not None:
            stream = torch._C._cuda_getCurrentRawStream(device)
            header = (stream, compiled.function, compiled.packed_metadata, *NO_HOOKS)
            compiled.run(*grid, *header, *arguments, *self.values)
            return
        compiled = self.kernel[grid](*arguments, **self.constants)
        if device >= 0:  # Triton's interpreter compiles nothing
            for parameter, value in zip(self.kernel.params, arguments):
                assert not isinstance(value, int) or parameter.do_not_specialize, f"{parameter.name} is specialised"
            self.forms[key] = compiled
