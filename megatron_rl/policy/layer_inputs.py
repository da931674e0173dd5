"""What the layers are given besides the hidden states."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megatron_rl.kernels.attention import Segments
from megatron_rl.kernels.histories import Histories
from megatron_rl.kernels.rotary import RotaryTable
from megatron_rl.policy.route_replay import Routes

if TYPE_CHECKING:
    from megatron_rl.policy.dispatch import Dispatch


@dataclass
class LayerInputs:
    """For one microbatch in one pass. It rides through Megatron's block as its `packed_seq_params`."""

    segments: Segments
    rotary: RotaryTable
    histories: Histories | None  # for delta nets
    routes: Routes | None
    most_tokens: int  # that any rank has in this microbatch, which expert ranks must agree on
    dispatches: dict[int, "Dispatch"] = field(default_factory=dict)  # by expert layer, kept for recompute
