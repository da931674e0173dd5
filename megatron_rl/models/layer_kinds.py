"""A layer is one kind of attention and one kind of MLP. policy/builder.py builds them.

A kind's new field needs a default that means what models did before it: see models/fingerprint.py.
"""

from typing import NamedTuple

from megatron_rl.models.attention_kinds import Attention, DeltaNet, LatentAttention
from megatron_rl.models.mlp_kinds import DenseMLP, Experts
from megatron_rl.models.weight_rules import Rule

type AttentionKind = Attention | LatentAttention | DeltaNet
type MLPKind = DenseMLP | Experts
type Kind = AttentionKind | MLPKind


class Layer(NamedTuple):
    attention: AttentionKind
    mlp: MLPKind

    def rules(self, hidden: int) -> list[Rule]:
        return self.attention.rules(hidden) + self.mlp.rules(hidden)
