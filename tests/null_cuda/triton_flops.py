"""The FLOPs of a Triton kernel's products, over all programs of its grid and all turns of their loops.

Loops' bounds and branches' conditions are worked out for every program, from the compiled form's integer arithmetic on
the arguments, the program's number and integers loaded one at a time, such as the ends of sequences. Beyond that:

- a branch whose condition is not known costs both its sides, and an early return saves nothing;
- a product in a loop whose bounds are not known, or in a `while` loop, raises, since no guess would be safe.
"""

import functools
import math
import re
from typing import NamedTuple

import numpy as np
import torch

from tests.null_cuda.host_memory import host, on_gpu
from tests.null_cuda.triton_bytes import VALUE

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
ARITHMETIC = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "arith.remsi": np.fmod,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.select": np.where,
    "arith.extsi": np.int64,
    "arith.extui": np.int64,
    "arith.trunci": np.int64,
}


class Operation(NamedTuple):
    result: str | None
    name: str
    text: str
    operands: list[str]
    regions: list[list["Operation"]]


class Pointer(NamedTuple):
    tensor: torch.Tensor
    offset: np.ndarray


def triton_flops(compiled, arguments, grid):
    ttir = compiled.asm["ttir"]
    if "tt.dot" not in ttir:
        return 0
    return Programs(compiled.name, arguments, grid).flops(_operations(ttir), times=np.ones(math.prod(grid)))


class Programs:
    """The scalars that are known, each with one entry for every program or one for all."""

    def __init__(self, kernel, arguments, grid):
        self.kernel = kernel
        self.counts = dict(zip("xyz", grid))
        self.numbers = dict(zip("xyz", np.indices(grid).reshape(3, -1)))
        self.known = {f"%{name}": np.int64(value) for name, value in arguments.items() if isinstance(value, int)}
        self.known |= {f"%{name}": Pointer(value, np.int64(0)) for name, value in arguments.items() if on_gpu(value)}

    def flops(self, operations, times):
        """`times` is how often each program gets here, or NaN."""
        total = 0.0
        for operation in operations:
            operands = [self.known.get(operand) for operand in operation.operands]
            if operation.name.startswith("tt.dot"):
                assert not np.isnan(times).any(), f"cannot tell how often {self.kernel} repeats a product"
                total += times.sum() * _product_flops(operation.text)
            for name in re.findall(rf"({VALUE}) = ", operation.text):  # a loop's own, which may reuse a name
                self.known.pop(name, None)
            for region, repeats in zip(operation.regions, _repeats(operation, operands)):
                total += self.flops(region, times * repeats)
            self.known[operation.result] = self._scalar(operation, operands)
        return total

    def _scalar(self, operation, operands):
        name, text = operation.name, operation.text
        if "tensor<" in text or any(operand is None for operand in operands):
            return None
        if name == "tt.get_program_id":
            return self.numbers[text[0]]
        if name == "tt.get_num_programs":
            return self.counts[text[0]]
        if name == "arith.constant" and (number := re.match(r"(-?\d+) : i", text)):
            return np.int64(number[1])
        if name == "tt.addptr":
            return Pointer(operands[0].tensor, operands[0].offset + operands[1])
        if name == "tt.load" and len(operands) == 1:
            return _loaded(operands[0])
        if any(isinstance(operand, Pointer) for operand in operands):
            return None
        if name == "arith.cmpi":
            return COMPARISONS[text.partition(",")[0][-2:]](*operands)
        return ARITHMETIC[name](*operands) if name in ARITHMETIC else None


def _repeats(operation, operands):
    """How often each of the operation's regions runs."""
    if operation.name == "scf.for" and all(bound is not None for bound in operands[1:4]):
        start, end, step = operands[1:4]
        return [np.maximum(np.ceil((end - start) / step), 0)]
    if operation.name == "scf.if":
        return [1, 1] if operands[0] is None else [operands[0] != 0, operands[0] == 0]
    return [np.nan] * len(operation.regions)


def _loaded(pointer):
    if pointer.tensor.is_floating_point() or not pointer.tensor.is_contiguous() or not pointer.tensor.numel():
        return None
    # A program that would read out of bounds has returned early.
    return host(pointer.tensor).flatten().numpy().take(pointer.offset, mode="clip").astype(np.int64)


def _product_flops(text):
    left, *_, result = (
        [int(size) for size in shape.split("x")] for shape in re.findall(r"tensor<([\dx]+)x[a-z]", text)
    )
    return 2 * math.prod(result) * left[-1]


@functools.cache
def _operations(ttir):
    assert "tt.call" not in ttir, "a function that is not inlined may hide products"
    body = re.split(r"\{\n", ttir[ttir.index("tt.func public") :], maxsplit=1)[1]
    open_regions = [[]]
    for line in map(str.strip, body.splitlines()):
        if line.startswith("}"):
            finished = open_regions.pop()
            if not open_regions:
                return finished
        else:
            result, name, text = re.match(rf"(?:({VALUE})\S* = )?(\S*) ?(.*)", line).groups()
            open_regions[-1].append(Operation(result, name, text, re.findall(VALUE, text), []))
        if line.endswith("{"):
            regions = open_regions[-1][-1].regions
            regions.append([])
            open_regions.append(regions[-1])
    raise AssertionError("the kernel's body never ends")
