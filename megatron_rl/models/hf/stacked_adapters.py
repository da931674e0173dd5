"""PEFT's other form of the experts' adapters: one pair of factors for all of a layer's `gate_up_proj` or `down_proj`.

A holds the experts' rows in turn. B's columns go through the experts fastest, and then through the rank. In
`gate_up_proj` the rank is doubled, and B is block diagonal if gate_proj and up_proj have adapters of their own.
"""

import re
from collections import defaultdict

import torch
from torch import Tensor

type Pair = tuple[Tensor, Tensor]

PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(\w+)\.weight")


def stack_of(matrix: str) -> tuple[str, str] | None:
    """The module and the parameter in which transformers holds an expert's matrix."""
    if not (match := _EXPERT.fullmatch(matrix)):
        return None
    return match[1], next(parameter for parameter, parts in PARTS.items() if match[2] in parts)


def wrapper_name(module: str, parameter: str, has_down: bool) -> str:
    """PEFT wraps the module once for each parameter, and down_proj last."""
    return f"{module}.base_layer" if parameter != "down_proj" and has_down else module


def stacked(factors: dict[str, Pair]) -> dict[str, Pair]:
    """Any other matrix keeps its own pair."""
    result = {}
    stacks = defaultdict(list)
    for name, pair in factors.items():
        if stack := stack_of(name):
            stacks[stack].append(name)
        else:
            result[name] = pair
    for (module, parameter), names in stacks.items():
        parts = PARTS[parameter]
        unadapted = tuple(map(torch.zeros_like, factors[names[0]]))
        count = len({name.split(".")[-3] for name in names})
        experts = [[factors.get(f"{module}.{i}.{part}.weight", unadapted) for part in parts] for i in range(count)]
        a = torch.cat([own for pairs in experts for own, _ in pairs])
        b = torch.stack([torch.block_diag(*(own for _, own in pairs)) for pairs in experts], dim=-1).flatten(1)
        result[f"{wrapper_name(module, parameter, (module, 'down_proj') in stacks)}.weight"] = a, b
    return result


def unstacked(module: str, parameter: str, pair: Pair, rank: int) -> dict[str, Pair]:
    """Raises ValueError if the pair is not that of separate adapters."""
    parts = PARTS[parameter]
    count = len(pair[0]) // (len(parts) * rank)
    a = pair[0].unflatten(0, (count, len(parts), rank))
    b = pair[1].unflatten(1, (len(parts), rank, count))
    b = b.unflatten(0, (len(parts), -1))  # part, row, part, rank, expert
    if len(parts) == 2 and (b[0, :, 1].any() or b[1, :, 0].any()):
        raise ValueError("gate_proj and up_proj share their factors")
    return {
        f"{module}.{expert}.{part}.weight": (a[expert, index], b[index, :, index, :, expert])
        for expert in range(count)
        for index, part in enumerate(parts)
    }
