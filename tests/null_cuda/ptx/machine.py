"""Runs the programs of a grid one after another, and checks every access to memory."""

import numpy as np

from tests.null_cuda.ptx.instructions import ARITHMETIC, COMPARISONS, SHIFTS, bits_in, decode, encode, parse

WARP = 32
UNWRITTEN = 2**64 - 1  # NaN in every float type


class Memory:
    """Areas by their first address. Each has its bytes, and for each byte whether a kernel may touch it."""

    def __init__(self, areas):
        self.areas = areas

    def locate(self, addresses, size):
        """The area's bytes, and which of them each thread reaches."""
        assert not (addresses % size).any(), "misaligned access"
        for start, (data, allowed) in self.areas.items():
            if start <= addresses.min() and addresses.max() + size <= start + len(data):
                places = (addresses - start).astype(np.int64)[:, None] + np.arange(size)
                if allowed[places].all():
                    return data, places
        raise AssertionError("access out of bounds")


def execute(ptx, metadata, grid, parameters, memory):
    """`parameters` are the bits of the kernel's arguments."""
    instructions, labels = parse(ptx)
    unknown = {instruction.name for instruction in instructions} - {*HANDLERS, "bra", "ret"}
    assert not unknown, f"unknown instruction: {', '.join(sorted(unknown))}"
    symbols = {f"{metadata.name}_param_{number}": bits for number, bits in enumerate(parameters)}
    symbols |= {f"%nctaid.{axis}": size for axis, size in zip("xyz", grid)}
    for place in np.ndindex(*grid):
        numbers = {f"%ctaid.{axis}": number for axis, number in zip("xyz", place)}
        with np.errstate(all="ignore"):
            Program(metadata, symbols | numbers, memory).run(instructions, labels)


class Program:
    def __init__(self, metadata, symbols, memory):
        self.threads = np.arange(WARP * metadata.num_warps)
        self.lanes = self.threads % WARP
        self.registers = {name: self.for_all(bits) for name, bits in (symbols | {"global_smem": 0}).items()}
        self.registers["%tid.x"] = self.threads.astype(np.uint64)
        shared = Memory({0: (np.full(metadata.shared, 255, np.uint8), np.ones(metadata.shared, bool))})
        self.spaces = {"global": memory, "shared": shared}

    def run(self, instructions, labels):
        place = 0
        while True:
            guard, name, types, operands = instructions[place]
            place += 1
            self.active = self.lanes >= 0 if guard is None else self.read(guard.lstrip("!"), "pred") != ("!" in guard)
            if not self.active.any():
                continue
            if name in HANDLERS:
                HANDLERS[name](self, name, *types, *operands)
                continue
            assert self.active.all(), "threads that part ways cannot run in step"
            if name == "ret":
                return
            place = labels[operands[0][0]]

    def for_all(self, bits):
        return np.full(len(self.threads), bits % 2**64, np.uint64)

    def read(self, operand, kind="b64"):
        if operand not in self.registers:
            number = operand.rstrip("U").replace("0f", "0x", operand.startswith("0f"))
            self.registers[operand] = self.for_all(int(number, 0))  # which raises for a register never written
        return decode(self.registers[operand], kind)

    def write(self, register, values, kind):
        self.registers[register] = np.where(self.active, encode(values, kind), self.registers.get(register, UNWRITTEN))

    def compute(self, name, kind, result, *sources):
        values = [self.read(source, kind) for (source,) in sources]
        if name in COMPARISONS:
            self.write(*result, COMPARISONS[name](*values), "pred")
        else:
            self.write(*result, ARITHMETIC[name](*values), kind)

    def shift(self, name, kind, result, source, *amounts):
        values = self.read(*source, kind)
        self.write(*result, SHIFTS[name](values, *(self.read(*x, "u32").astype(values.dtype) for x in amounts)), kind)

    def multiply_in_full(self, name, kind, result, left, right, addend=("0",)):
        product = self.read(*left, kind).astype(object) * self.read(*right, kind).astype(object)
        if name == "mul.hi":
            self.write(*result, (product >> bits_in(kind)) % 2**64, kind)
        else:
            self.write(*result, (product + self.read(*addend)) % 2**64, f"b{2 * bits_in(kind)}")

    def convert(self, name, to_kind, from_kind, result, *sources):
        values = [self.read(source, from_kind) for (source,) in sources]
        self.write(*result, np.stack(values[::-1]) if to_kind == "bf16x2" else values[0], to_kind)

    def select(self, name, kind, result, if_so, if_not, condition):
        self.write(*result, np.where(self.read(*condition, "pred"), self.read(*if_so), self.read(*if_not)), "b64")

    def move(self, name, kind, results, sources):
        """It also packs several registers into one, or unpacks one."""
        each = bits_in(kind) // len(sources)
        bits = sum(self.read(source, f"b{each}") << each * number for number, source in enumerate(sources))
        each = bits_in(kind) // len(results)
        for number, result in enumerate(results):
            self.write(result, bits >> each * number, f"b{each}")

    def shuffle(self, name, kind, result, source, distance, clamp, members):
        assert (clamp, members) == (["31"], ["-1"]), "unknown instruction: shfl within part of a warp"
        self.write(*result, self.read(*source)[self.threads ^ self.read(*distance, "s32") % WARP], kind)

    def load_parameter(self, name, kind, result, parameter):
        self.write(*result, self.read(*parameter, kind), "b64")

    def locate(self, name, address, size, threads):
        space = name.rpartition(".")[2]
        addresses = decode(sum(map(self.read, address)), "u32" if space == "shared" else "u64")
        return self.spaces[space].locate(addresses[threads], size)

    def load(self, name, kind, results, address):
        size = bits_in(kind) // 8
        data, places = self.locate(name, address, size * len(results), self.active)
        bits = np.zeros((len(self.threads), len(results)), np.uint64)
        bits[self.active] = data[places].view(f"u{size}")
        for result, column in zip(results, bits.T):
            self.write(result, decode(column, kind), "b64")

    def store(self, name, kind, address, sources):
        size = bits_in(kind) // 8
        data, places = self.locate(name, address, size * len(sources), self.active)
        data[places] = np.stack([self.read(x)[self.active] for x in sources], 1).astype(f"u{size}").view(np.uint8)

    def load_matrices(self, name, kind, results, address):
        """Eight lanes give the addresses of a matrix's rows, and each lane of the warp gets two of its values."""
        for number, result in enumerate(results):
            data, places = self.locate(name, address, 16, self.lanes // 8 == number)
            self.write(result, data[places].view(np.uint32).flatten(), "b32")


HANDLERS = {
    **dict.fromkeys([*ARITHMETIC, *COMPARISONS], Program.compute),
    **dict.fromkeys(SHIFTS, Program.shift),
    **dict.fromkeys(["mul.wide", "mad.wide", "mul.hi"], Program.multiply_in_full),
    **dict.fromkeys(["ld.global", "ld.shared"], Program.load),
    **dict.fromkeys(["st.global", "st.shared"], Program.store),
    "ldmatrix.shared": Program.load_matrices,
    "shfl.bfly": Program.shuffle,
    "bar": lambda *_: None,  # the threads are in step anyway
    "cvt": Program.convert,
    "selp": Program.select,
    "mov": Program.move,
    "ld.param": Program.load_parameter,
}
