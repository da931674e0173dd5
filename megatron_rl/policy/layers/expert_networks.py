"""The SwiGLU networks of the experts that a rank holds.

They take rows that are sorted by expert, where each expert's rows end, and a weight for each row's result.
"""

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor

from megatron_rl.kernels.layers.grouped import grouped_linear, run_lengths
from megatron_rl.models.mlp_kinds import Experts
from megatron_rl.policy.layers.swiglu import weighted_swiglu


def expert_networks(config: Any, kind: Experts, pg_collection: Any) -> torch.nn.Module:
    held = kind.count // pg_collection.ep.size()
    return (
        _fp8_networks(config, held, pg_collection) if config.fp8 else StackedNetworks(config, kind, held, pg_collection)
    )


def _fp8_networks(config: Any, held: int, pg_collection: Any) -> torch.nn.Module:
    """Transformer Engine's. They need the number of each expert's rows on the host."""
    from megatron.core.extensions import transformer_engine as te
    from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP

    class Networks(TEGroupedMLP):
        def forward(self, rows: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
            return super().forward(rows, run_lengths(ends), weights)[0]

    parts = GroupedMLPSubmodules(te.TEColumnParallelGroupedLinear, te.TERowParallelGroupedLinear)
    return Networks(held, config, parts, pg_collection)


class StackedNetworks(torch.nn.Module):
    """Each weight is [experts, outputs, inputs], as a grouped matrix product takes it."""

    def __init__(self, config: Any, kind: Experts, held: int, pg_collection: Any) -> None:
        super().__init__()
        self.kind = kind
        self.groups = pg_collection
        width = kind.width // pg_collection.expt_tp.size()
        placement: dict[str, Any] = {"dtype": config.params_dtype, "device": torch.cuda.current_device()}
        self.linear_fc1 = torch.nn.Parameter(torch.empty(held, 2 * width, config.hidden_size, **placement))
        self.linear_fc2 = torch.nn.Parameter(torch.empty(held, config.hidden_size, width, **placement))
        for weight, split_dim in ((self.linear_fc1, 1), (self.linear_fc2, 2)):
            set_tensor_model_parallel_attributes(weight, is_parallel=True, dim=split_dim, stride=1)
            # If false, Megatron sums the gradient only over the ranks that hold the same experts.
            weight.allreduce = pg_collection.ep.size() == 1  # type: ignore[attr-defined]

        self.adapters = torch.nn.ModuleDict()  # under LoRA, by the name of their weight

    def forward(self, rows: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
        gate_and_up = self._product("linear_fc1", rows, ends)
        return self._product("linear_fc2", weighted_swiglu(gate_and_up, weights), ends)

    def _product(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        out = grouped_linear(rows, getattr(self, name), ends)
        adapter: Any = self.adapters[name] if name in self.adapters else None  # noqa: SIM401  # a ModuleDict has no get
        return adapter.added(out, adapter(rows, ends)) if adapter and adapter.is_on else out

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        assert not sharded_offsets, "a checkpoint has a key for each layer"
        return {
            f"{prefix}linear_fc1": self._shards(f"{prefix}experts.linear_fc1.weight", self.linear_fc1, parts=2),
            f"{prefix}linear_fc2": self._shards(f"{prefix}experts.linear_fc2.weight", self.linear_fc2, parts=1),
        }

    def _shards(self, key: str, weight: Any, parts: int) -> ShardedTensorFactory:
        """A shard for each expert and each of its `parts`: a checkpoint has all of the gate's rows before the up's."""
        first_expert = self.groups.ep.rank() * len(weight)
        slices = self.groups.expt_tp

        @torch.no_grad()
        def split(key: str, values: Tensor, replica_id: Any, flattened_range: None) -> list[ShardedTensor]:
            return [
                ShardedTensor.from_rank_offsets(
                    key,
                    shard,
                    (0, first_expert + expert, self.kind.count),
                    (weight.partition_dim, part * slices.size() + slices.rank(), parts * slices.size()),
                    replica_id=replica_id,
                    prepend_axis_num=1,
                )
                for expert, matrix in enumerate(values)
                for part, shard in enumerate(matrix.chunk(parts))
            ]

        def join(shards: list[Tensor]) -> Tensor:
            return torch.cat([shard.cpu() for shard in shards]).view(weight.shape)  # the device may have no room

        return ShardedTensorFactory(key, weight, split, join, replica_id=(0, 0, self.groups.expt_dp.rank()))
