"""The kinds of attention and MLP that a layer can have: their sizes, weights and cost. policy/builder.py builds them.

A new field needs a default that means what models did before it, since models/fingerprint.py leaves defaults out.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from megatron_rl.models.weight_rules import Rule, Shape, Split


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention with rotary positions."""

    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    qk_norm: bool = False  # an RMS norm over each query head and each key head

    def rules(self, hidden: int) -> list[Rule]:
        query_rows, key_rows = self.heads * self.head_size, self.kv_heads * self.head_size
        rows = {"q_proj": query_rows, "k_proj": key_rows, "v_proj": key_rows}
        matrices: dict[str, Shape] = {f"self_attn.{name}.weight": (size, hidden) for name, size in rows.items()}
        biases: dict[str, Shape] = {f"self_attn.{name}.bias": (size,) for name, size in rows.items()}
        rules = [
            Rule(
                "self_attention.linear_qkv.layer_norm_weight",
                Split.NONE,
                {"input_layernorm.weight": (hidden,)},
                local_name="input_layernorm.weight",
            ),
            Rule("self_attention.linear_qkv.weight", Split.ROWS, matrices, blocks=self.kv_heads),
        ]
        if self.qkv_bias:
            rules.append(Rule("self_attention.linear_qkv.bias", Split.ROWS, biases, blocks=self.kv_heads))
        if self.qk_norm:
            rules += [
                Rule("self_attention.q_layernorm.weight", Split.NONE, {"self_attn.q_norm.weight": (self.head_size,)}),
                Rule("self_attention.k_layernorm.weight", Split.NONE, {"self_attn.k_norm.weight": (self.head_size,)}),
            ]
        output: dict[str, Shape] = {"self_attn.o_proj.weight": (hidden, query_rows)}
        return [*rules, Rule("self_attention.linear_proj.weight", Split.COLUMNS, output)]

    def flops_per_token(self, hidden: int) -> int:
        return 4 * hidden * self.head_size * (self.heads + self.kv_heads)

    @property
    def flops_per_pair(self) -> int:
        """The cost of one query attending to one key."""
        return 4 * self.heads * self.head_size

    def cached_values(self, tensor_ranks: int) -> int:
        """How many values one rank of a server caches for each token."""
        return 2 * max(self.kv_heads // tensor_ranks, 1) * self.head_size

    def divides_over(self, tensor_ranks: int) -> bool:
        qkv_rows = (self.heads + 2 * self.kv_heads) * self.head_size
        keys_divide = self.kv_heads % tensor_ranks == 0 or tensor_ranks % self.kv_heads == 0
        return keys_divide and self.heads % tensor_ranks == 0 and qkv_rows % tensor_ranks == 0

    def __str__(self) -> str:
        return f"{self.heads} attention heads, {self.kv_heads} key/value heads"


@dataclass(frozen=True)
class DenseMLP:
    """One SwiGLU network for all tokens."""

    width: int

    def rules(self, hidden: int) -> list[Rule]:
        gate_and_up, down = _swiglu_tensors("mlp", hidden, self.width)
        return [
            Rule(
                "mlp.linear_fc1.layer_norm_weight",
                Split.NONE,
                {"post_attention_layernorm.weight": (hidden,)},
                local_name="pre_mlp_layernorm.weight",
            ),
            Rule("mlp.linear_fc1.weight", Split.ROWS_OF_EACH, gate_and_up),
            Rule("mlp.linear_fc2.weight", Split.COLUMNS, down),
        ]

    def flops_per_token(self, hidden: int) -> int:
        return 6 * hidden * self.width

    def divides_over(self, tensor_ranks: int) -> bool:
        return self.width % tensor_ranks == 0

    def __str__(self) -> str:
        return f"MLP width {self.width}"


@dataclass(frozen=True)
class Experts:
    """A router sends each token to a few of many SwiGLU networks."""

    width: int  # of one expert
    count: int
    per_token: int
    normalize: bool  # whether the weights of a token's experts are scaled to sum to 1
    # "biased_sigmoid" adds a frozen bias to the scores when it chooses experts, but not when it weights them.
    scoring: Literal["softmax", "biased_sigmoid"] = "softmax"

    def rules(self, hidden: int) -> list[Rule]:
        gate_and_up, down = _swiglu_tensors("mlp.experts.{expert}", hidden, self.width)
        rules = [
            Rule("pre_mlp_layernorm.weight", Split.NONE, {"post_attention_layernorm.weight": (hidden,)}),
            Rule("mlp.router.weight", Split.NONE, {"mlp.gate.weight": (self.count, hidden)}),
            Rule("mlp.experts.experts.linear_fc1.weight", Split.ROWS_OF_EACH, gate_and_up, experts=self.count),
            Rule("mlp.experts.experts.linear_fc2.weight", Split.COLUMNS, down, experts=self.count),
        ]
        if self.scoring == "biased_sigmoid":
            bias: dict[str, Shape] = {"mlp.gate.e_score_correction_bias": (self.count,)}
            rules.append(Rule("mlp.router.expert_bias", Split.NONE, bias, float32=True))
        return rules

    def flops_per_token(self, hidden: int) -> int:
        return 6 * hidden * self.width * self.per_token

    def divides_over(self, tensor_ranks: int) -> bool:
        return self.width % tensor_ranks == 0

    def __str__(self) -> str:
        return f"expert width {self.width}"


type Kind = Attention | DenseMLP | Experts


class Layer(NamedTuple):
    attention: Attention
    mlp: DenseMLP | Experts

    def rules(self, hidden: int) -> list[Rule]:
        return self.attention.rules(hidden) + self.mlp.rules(hidden)


def _swiglu_tensors(module: str, hidden: int, width: int) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The gate and up projections, which Megatron keeps in one weight, and the down projection."""
    return (
        {f"{module}.gate_proj.weight": (width, hidden), f"{module}.up_proj.weight": (width, hidden)},
        {f"{module}.down_proj.weight": (hidden, width)},
    )
