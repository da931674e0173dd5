"""The low-rank branch beside one of Megatron's weights.

Every tensor rank holds the whole factors, which are small, and uses the slices that match its shard of the weight. So
they have one form in every layout, and a factor of which a rank sees only a part has its gradient summed over them.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_rl.kernels.head import LowRank
from megatron_rl.kernels.layers.norm import add_and_norm
from megatron_rl.kernels.layers.operands import Norm
from megatron_rl.kernels.products import grouped_linear
from megatron_rl.models.lora import Lora
from megatron_rl.models.mapping import Piece, Weight
from megatron_rl.models.merging import rounded_up_by_chance
from megatron_rl.models.weight_rules import Split

GOLDEN_RATIO_OF_DRAWS = 40503  # 2^16 / 1.618, which spreads neighbouring values evenly


class Adapter(torch.nn.Module):
    """Where Megatron stacks several matrices in one weight, `a` and `b` stack the rows of their separate factors."""

    rows: Tensor
    owners: Tensor

    def __init__(self, weight: Weight, shard: Tensor, pieces: list[Piece], lora: Lora) -> None:
        """For experts, `weight` and `pieces` are the first one's, and `shard` has a matrix for each."""
        super().__init__()
        self.weight_of = weight
        self.scale = lora.scale
        self.is_on = True
        self.is_served_merged = False
        adapted = [name for name in weight.tensors if name in lora.shapes]
        starts = [0, *accumulate(lora.shapes[name][0] for name in adapted)]
        experts = shard.shape[:-2]
        self.a = torch.nn.Parameter(shard.new_zeros(*experts, len(adapted) * lora.rank, lora.shapes[adapted[0]][1]))
        self.b = torch.nn.Parameter(shard.new_zeros(*experts, starts[-1], lora.rank))
        self.places: dict[str, tuple[int | None, slice, slice]] = {}
        held = range(experts[0]) if experts else [None]
        for expert in held:
            one = weight if expert is None else replace(weight, expert=(weight.expert or 0) + expert)
            for i, name in enumerate(name for name in one.tensors if name in lora.shapes):
                self.places[name] = expert, slice(i * lora.rank, (i + 1) * lora.rank), slice(starts[i], starts[i + 1])

        # For each row of the shard: its row in `b`, and which of the adapted matrices it belongs to, if any.
        rows = torch.zeros(shard.shape[-2], dtype=torch.long)
        owners = torch.zeros(shard.shape[-2], len(adapted), 1)
        self.columns = slice(None)
        for piece in (piece for piece in pieces if piece.tensor in adapted):
            if piece.dim == 1:
                self.columns = slice(piece.start, piece.start + piece.length)
                piece = Piece(piece.tensor, 0, 0, len(rows), 0)
            place = slice(piece.offset, piece.offset + piece.length)
            rows[place] = starts[adapted.index(piece.tensor)] + piece.start + torch.arange(piece.length)
            owners[place, adapted.index(piece.tensor)] = 1
        self.register_buffer("rows", rows.to(shard.device), persistent=False)
        self.register_buffer("owners", owners.to(shard), persistent=False)

    def factors_of(self, name: str, stacked: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Views of the A and B of one Hugging Face matrix, or of their places in other tensors of the same shapes."""
        expert, rows_in_a, rows_in_b = self.places[name]
        a, b = (each.detach() if expert is None else each.detach()[expert] for each in stacked or (self.a, self.b))
        return a[rows_in_a], b[rows_in_b]

    def added(self, output: Tensor, change: Tensor) -> Tensor:
        """Rounds as the servers will, or the trainer would score another policy than they sample.

        An output is a bfloat16 already, so the plain sum drops any change below half a step. So does SGLang beside an
        adapter, but not with merged weights.
        """
        total = output + change
        if not self.is_served_merged or total.dtype != torch.bfloat16:
            return total
        with torch.no_grad():
            # The output's own bits serve as the draw, so that every pass over a token rounds alike.
            draws = output.view(torch.int16).int().mul_(GOLDEN_RATIO_OF_DRAWS)
            correction = rounded_up_by_chance(output.float().add_(change), draws).sub_(total)
        return total + correction

    def _own_factors(self) -> tuple[Tensor, Tensor]:
        """For this rank's shard. Each row of the second is zero outside its own matrix's part of the first's result."""
        spread = self.b.index_select(-2, self.rows).unsqueeze(-2) * self.owners
        return self.a[..., self.columns], spread.flatten(-2)


class LinearAdapter(Adapter):
    def attach_to(self, linear: Any, config: Any, group: Any) -> None:
        self.config = config
        self.group = group
        self.split = self.weight_of.rule.split
        by_sequence = config.sequence_parallel  # then a rank sees only its own tokens on one side or on both
        self.a.sum_gradients_across_tp_domain = by_sequence or self.split == Split.COLUMNS  # type: ignore[attr-defined]
        by_rows = self.split in (Split.ROWS, Split.ROWS_OF_EACH)
        self.b.sum_gradients_across_tp_domain = by_sequence or by_rows  # type: ignore[attr-defined]
        linear.adapter = self
        linear.register_forward_hook(self._add_to_output)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self._own_factors()
        return F.linear(self._across_ranks(F.linear(x, a) * self.scale), b)

    def _across_ranks(self, low: Tensor) -> Tensor:
        """What the linear layer does to its input or its output, on the narrow values between the factors."""
        if self.split == Split.NONE or self.group.size() == 1:
            return low
        if self.split == Split.COLUMNS and self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(low, group=self.group)
        if self.split == Split.COLUMNS:
            return tensor_parallel.reduce_from_tensor_model_parallel_region(low, group=self.group)
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(low, group=self.group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(low, group=self.group)

    def _add_to_output(self, linear: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if not self.is_on:
            return output
        x = inputs[0]
        if (gain := getattr(linear, "layer_norm_weight", None)) is not None:  # Transformer Engine's applies it inside
            norm = Norm(gain, self.config.layernorm_epsilon, self.config.layernorm_zero_centered_gamma)
            x = add_and_norm(x, None, norm)[0]
        if isinstance(output, tuple):
            return self.added(output[0], self(x)), *output[1:]
        return self.added(output, self(x))


class HeadAdapter(Adapter):
    """The fused head adds its product to each chunk of logits."""

    def attach_to(self, output_layer: Any) -> None:
        for factor in (self.a, self.b):  # a tensor rank sees only its own part of the vocabulary
            factor.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
        output_layer.adapter = self

    def forward(self, hidden: Tensor) -> LowRank:
        a, b = self._own_factors()
        return LowRank(F.linear(hidden, a) * self.scale, b)


class ExpertsAdapter(Adapter):
    def attach_to(self, networks: Any, name: str) -> None:
        """Tensor ranks either slice every expert, and sum their results later, or hold different experts."""
        are_sliced = networks.groups.ep.size() == 1
        for factor in (self.a, self.b):
            factor.allreduce = factor.sum_gradients_across_tp_domain = are_sliced  # type: ignore[attr-defined]
            tensor_parallel.set_tensor_model_parallel_attributes(factor, is_parallel=not are_sliced, dim=0, stride=1)
        networks.adapters[name] = self

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        a, b = self._own_factors()
        return grouped_linear(grouped_linear(rows, a.contiguous(), ends) * self.scale, b, ends)
