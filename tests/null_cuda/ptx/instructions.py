"""PTX as a list of instructions, and what those that only compute do. A register holds 64 bits for each thread."""

import re
from typing import NamedTuple

import numpy as np

TYPE = re.compile(r"pred|[bsu](8|16|32|64)|f32|bf16|bf16x2")
# Modifiers that say nothing beyond the operands, or change at most the last bits. Any other is part of the name.
IGNORED = re.compile(r"rn|approx|full|ftz|lo|uni|sync|aligned|m8n8|v[24]|x[124]")


class Instruction(NamedTuple):
    guard: str | None  # a predicate, perhaps after "!"
    name: str
    types: list[str]
    operands: list[list[str]]  # each has the registers of a vector, or the terms of an address


def parse(ptx):
    """The instructions, and the place of each label among them."""
    body = re.sub(r"//.*", "", ptx[ptx.index(".entry") : ptx.index("$L__func_end")]).partition("{")[2]
    instructions, labels = [], {}
    for line in re.split(r"[;\n]", body):
        statement = line.strip().lstrip("{} \t")
        if statement.endswith(":"):
            labels[statement[:-1]] = len(instructions)
        elif statement and not statement.startswith("."):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", statement).groups()
            parts = [part for part in opcode.replace("::cta", "").split(".") if not IGNORED.fullmatch(part)]
            name = ".".join(part for part in parts if not TYPE.fullmatch(part))
            operands = [re.findall(r"[^][{},+\s]+", x) for x in re.findall(r"\{.*?\}|[^,\s][^,]*", rest)]
            instructions.append(Instruction(guard, name, list(filter(TYPE.fullmatch, parts)), operands))
    return instructions, labels


def bits_in(kind):
    return {"pred": 1, "bf16x2": 32}.get(kind) or int(kind.lstrip("bsuf"))


def decode(bits, kind):
    if kind == "bf16x2":
        return np.stack([decode(bits, "bf16"), decode(bits >> 16, "bf16")])
    if kind in ("f32", "bf16"):
        return (bits << 32 - bits_in(kind)).astype(np.uint32).view(np.float32)
    unused = 64 - bits_in(kind)
    return (bits << unused).view(np.int64 if kind.startswith("s") else np.uint64) >> unused


def encode(values, kind):
    if kind == "bf16x2":
        return encode(values[0], "bf16") | encode(values[1], "bf16") << 16
    if kind == "f32":
        return values.astype(np.float32).view(np.uint32).astype(np.uint64)
    if kind == "bf16":  # to the nearest, and from a tie to the even one
        bits = encode(values, "f32")
        return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return values.astype(np.uint64) & 2 ** bits_in(kind) - 1


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def bit_field(x, start, length):
    return (x >> start) << (64 - length) >> (64 - length)


ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.fmax,
    "min": np.fmin,
    "ex2": np.exp2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shf.l.wrap": lambda low, high, amount: (high << 32 | low) << (amount & 31) >> 32,
}
SHIFTS = {"shl": np.left_shift, "shr": np.right_shift, "bfe": bit_field}  # their amounts are u32, whatever the type
COMPARISONS = {
    "setp.eq": np.equal,
    "setp.ne": lambda a, b: (a < b) | (a > b),  # false for NaN
    "setp.lt": np.less,
    "setp.le": np.less_equal,
    "setp.gt": np.greater,
    "setp.ge": np.greater_equal,
}
