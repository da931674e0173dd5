"""How Hugging Face tensors make up one of Megatron's, which is all that loading, export and weight sync need."""

from dataclasses import dataclass
from enum import Enum, auto

type Shape = tuple[int, ...]


class Split(Enum):
    """How the tensor-parallel ranks divide a weight."""

    NONE = auto()  # every rank holds all of it
    ROWS = auto()  # the tensors are stacked, and each rank takes an equal run of the rows
    COLUMNS = auto()  # each rank takes an equal run of the columns
    ROWS_OF_EACH = auto()  # each rank stacks its own share of every tensor, as SwiGLU needs of gate and up


@dataclass(frozen=True)
class Rule:
    """One of Megatron's parameters or buffers. Inside a layer, all names are relative to that layer."""

    name: str  # Megatron's name for it in a checkpoint
    split: Split
    tensors: dict[str, Shape]  # the Hugging Face tensors that it holds, in order
    blocks: int = 1  # the tensors take turns this many times: q, k and v alternate, one key/value head at a time
    experts: int = 0  # above 0 there is one for each expert, whose number fills "{expert}" in the tensors' names
    local_name: str | None = None  # its name under Megatron's local layer spec, where that differs
    float32: bool = False  # whether it stays in float32 when the model is in bfloat16
