"""The process groups of a parallel layout. Megatron keeps one set in a process, which models can share."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megatron_rl.config.schema import ParallelConfig
from megatron_rl.planning import layout
from megatron_rl.runtime.world import World


class ProcessGroups:
    """A replica is the set of ranks that hold one copy of a model and work on the same sequences."""

    def __init__(self, world: World, parallel: ParallelConfig) -> None:
        self.world, self.parallel = world, parallel
        parallel_state.initialize_model_parallel(
            parallel.tensor,
            parallel.pipeline,
            parallel.virtual_pipeline if parallel.virtual_pipeline > 1 else None,
            context_parallel_size=parallel.context,
            expert_model_parallel_size=parallel.expert,
            expert_tensor_parallel_size=layout.expert_tensor_size(parallel),
            distributed_timeout_minutes=world.timeout.total_seconds() / 60,
        )
        with torch.random.fork_rng(devices=[]):
            tensor_parallel.model_parallel_cuda_manual_seed(0)  # recompute needs the tracker; nothing draws from it
        self.tensor = parallel_state.get_tensor_model_parallel_group()
        self.context = parallel_state.get_context_parallel_group()
        self.pipeline = parallel_state.get_pipeline_model_parallel_group()
        self.replica: int = parallel_state.get_data_parallel_rank()
        self.replicas = world.size // parallel.ranks_per_replica

        ranks_of: dict[int, list[int]] = defaultdict(list)
        for rank, replica in enumerate(world.all_gather(self.replica)):
            ranks_of[replica].append(rank)
        self._replica_leader = ranks_of[self.replica][0]
        self._all_leaders = world.new_control_group([ranks[0] for ranks in ranks_of.values()])
        self._own_replica = {replica: world.new_control_group(ranks) for replica, ranks in ranks_of.items()}[
            self.replica
        ]

    @property
    def leads_replica(self) -> bool:
        return self.world.rank == self._replica_leader

    def scatter(self, shares: list[Any] | None) -> Any:
        """Rank 0 passes one value for each replica, and every rank gets its own replica's."""
        box = [None]
        if self.leads_replica:
            dist.scatter_object_list(box, shares, src=0, group=self._all_leaders)
        if self.parallel.ranks_per_replica > 1:
            dist.broadcast_object_list(box, src=self._replica_leader, group=self._own_replica)
        return box[0]

    def sum_over_replicas(self, *values: float) -> list[float]:
        """All ranks of a replica pass the same values, which count once."""
        return self.world.reduce(torch.tensor(values, dtype=torch.float64) * self.leads_replica).tolist()

    def close(self) -> None:
        self.world.barrier()
        dist.destroy_process_group(self._all_leaders)
        dist.destroy_process_group(self._own_replica)
        parallel_state.destroy_model_parallel()
