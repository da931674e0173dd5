"""How many bytes a Triton kernel reads and writes, from its arguments and what its compiled form does with them."""

import functools
import re

from tests.null_cuda.host_memory import on_gpu, stored_bytes

VALUE = r"%[\w.$-]+"
ACCESSES = {"tt.load": "r", "tt.store": "w", "tt.atomic_rmw": "rw", "tt.atomic_cas": "rw"}


def triton_bytes(compiled, arguments):
    """Every tensor counts whole: twice if the kernel both reads and writes it, and not at all if it never names it."""
    passes = _passes_over(compiled.asm["ttir"])
    return sum(stored_bytes(value) * passes.get(name, 1) for name, value in arguments.items() if on_gpu(value))


@functools.cache
def _passes_over(ttir):
    signature, body = re.split(r"\{\n", ttir[ttir.index("tt.func public") :], maxsplit=1)
    pointers = re.findall(rf"({VALUE}): !tt\.ptr", signature)
    sources = {pointer: {pointer} for pointer in pointers}  # the arguments from which each address may come
    accesses = {pointer: set() for pointer in pointers}
    for line in body.splitlines():
        for carried, initial in re.findall(rf"[(,] ?({VALUE}) = ({VALUE})", line):  # into a loop
            sources[carried] = sources.get(initial, set())
        result, operation, operands = re.match(rf"\s*(?:({VALUE})\S* = )?(\S*)(.*)", line).groups()
        operands = [sources.get(operand, set()) for operand in re.findall(VALUE, operands)]
        if operation in ACCESSES:
            for pointer in operands[0]:
                accesses[pointer] |= set(ACCESSES[operation])
        elif result:
            sources[result] = set().union(*operands)
    named = set(re.findall(VALUE, body))
    return {pointer[1:]: max(len(accesses[pointer]), pointer in named) for pointer in pointers}
