"""Weights that are published in FP8, with one scale for each block of a matrix, as DeepSeek's are."""

from typing import Any

from megatron_rl.models.weight_rules import Shape
from megatron_rl.runtime.rounding import divide_up

DTYPE = "F8_E4M3"  # as safetensors names it
SCALES_SUFFIX = "_scale_inv"  # after a weight's name. Despite the name, the weight is multiplied by them


def block_shape(config: dict[str, Any]) -> tuple[int, int] | None:
    """None unless config.json describes this format."""
    match config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if rows > 0 and columns > 0:
            return rows, columns
    return None


def scales_shape(matrix: Shape, block: tuple[int, int]) -> Shape:
    """The last block of a row or a column may be cut short."""
    return tuple(divide_up(size, step) for size, step in zip(matrix, block))
