"""Tries every layout on a cluster, and ranks those that fit by their modelled time for a step."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from megatron_rl.checks.conflicts import colocation_conflicts, layout_conflicts, rank_conflicts, server_size_conflicts
from megatron_rl.config.schema import Config
from megatron_rl.layout.ranks import layers_per_chunk, longest_sequence, shard_of
from megatron_rl.layout.servers import gpus_beside_the_teacher, place_servers
from megatron_rl.models.architecture import Architecture
from megatron_rl.planning import hardware
from megatron_rl.planning.capacity import FEW_SEQUENCES, host_memory_gib
from megatron_rl.planning.cluster import Allocation, Cluster
from megatron_rl.planning.memory import USABLE_SHARE, optimizer_bytes, stage_memory, value_bytes
from megatron_rl.planning.rollout_time import rollout_seconds
from megatron_rl.planning.server_memory import ServerMemory
from megatron_rl.planning.update_time import UpdateModel, UpdateTime
from megatron_rl.planning.workload import Minibatch, Workload
from megatron_rl.runtime.errors import SettingError

type Settings = dict[str, Any]  # by dotted config key

# Real lengths and routes are uneven, so pipeline, context and expert ranks wait for each other. An allowance for each:
UNEVENNESS = 1.04
NEARLY_AS_FAST = 1.02  # among such budgets and recomputes, the one that needs the least memory wins
POWERS = (1, 2, 4, 8, 16, 32, 64)
BUDGETS = (4096, 8192, 16384, 32768)
RECOMPUTE = ("attention", "full")


class GpuSplit(NamedTuple):
    """Which GPUs train and which generate."""

    ranks: int
    server_nodes: int
    server_gpus: int
    colocated: bool


@dataclass
class LayoutPlan:
    settings: Settings
    split: GpuSplit
    memory_gib: float  # of the fullest rank
    minibatch: Minibatch
    minibatch_time: UpdateTime
    update_seconds: float
    rollout_seconds: float
    step_seconds: float


@dataclass
class Search:
    config: Config
    model: Architecture
    machines: Allocation
    workload: Workload
    fixed: Settings  # what the user has chosen, and the search must keep
    least_gib: float = float("inf")  # of any layout that was tried
    least_host_gib: float = float("inf")
    servers_fit: bool = False

    def plans(self) -> list[LayoutPlan]:
        """The fastest first, with the best token budget and recompute for each split and set of parallel sizes."""
        plans = [plan for split in self._splits() for plan in self._plans_for(split, {})]
        if not plans and "optimizer.offload" not in self.fixed and self.config.optimizer.moments_dtype == "float32":
            plans = [plan for split in self._splits() for plan in self._plans_for(split, {"optimizer.offload": True})]
        return sorted(plans, key=lambda plan: (plan.step_seconds, plan.update_seconds))

    def _splits(self) -> Iterator[GpuSplit]:
        nodes = self.machines.nodes
        server_nodes = self.machines.server_nodes
        # A plan takes a teacher that the job serves only on a single node.
        gpus = gpus_beside_the_teacher(self.config, self.machines.gpus_per_node, 0)
        if not self.config.starts_servers:
            yield GpuSplit(nodes * gpus, 0, 0, False)
        elif nodes > 1 and (self.config.rollout.colocate or server_nodes == 0):  # across nodes, only if the user asks
            yield GpuSplit(nodes * gpus, 0, nodes * gpus, True)
        elif nodes > 1:
            for count in range(1, nodes) if server_nodes is None else [server_nodes]:
                yield GpuSplit((nodes - count) * gpus, count, count * gpus, False)
        else:
            if self.fixed.get("rollout.colocate") is not False and not any(colocation_conflicts(self.config)):
                yield GpuSplit(gpus, 0, gpus, True)
            if not self.fixed.get("rollout.colocate"):
                yield from (GpuSplit(ranks, 0, gpus - ranks, False) for ranks in range(1, gpus))

    def _plans_for(self, split: GpuSplit, further: Settings) -> Iterator[LayoutPlan]:
        if (servers := self._best_servers(split)) is None:
            return
        self.servers_fit = True
        generating, server_settings = servers
        for sizes in self._parallel_sizes(split.ranks):
            if not self._fits_the_hosts(self.config.changed(sizes | server_settings | further), split):
                continue
            budgets = self._combinations({"train.max_tokens_per_microbatch": BUDGETS})
            choices = [each for budget in budgets for each in self._with_recompute(sizes | budget, further, split)]
            tried = (self._plan(split, choice | server_settings | further, generating) for choice in choices)
            if fitting := [plan for plan in tried if plan]:
                fitting = [plan for plan in fitting if plan.settings["train.keep_attention"]] or fitting
                limit = NEARLY_AS_FAST * min(plan.update_seconds for plan in fitting)
                yield min((plan for plan in fitting if plan.update_seconds <= limit), key=lambda plan: plan.memory_gib)

    def _with_recompute(self, settings: Settings, further: Settings, split: GpuSplit) -> Iterator[Settings]:
        """No recompute if that fits, and otherwise each kind on the fewest layers that make it fit."""

        def chosen(kind: str, layers: int | None = None, keeps_attention: bool = True) -> Settings:
            train = {"train.recompute": kind, "train.recompute_layers": layers, "train.keep_attention": keeps_attention}
            return settings | {key: self.fixed.get(key, value) for key, value in train.items()}

        def fits(choice: Settings) -> bool:
            return self._fitting_gib(self.config.changed(choice | further), split.ranks) is not None

        wants_recompute = "train.recompute" in self.fixed or self.fixed.get("train.recompute_layers")
        if not wants_recompute and fits(chosen("none")):
            yield chosen("none")
            return
        most = max(layers_per_chunk(self.model, self.config.changed(settings).parallel))
        for kind in [self.fixed["train.recompute"]] if "train.recompute" in self.fixed else RECOMPUTE:
            if not fits(chosen(kind)):
                yield chosen(kind, keeps_attention=kind != "full")  # the last resort
                continue
            yield chosen(kind)  # which wins if it is nearly as fast
            too_few = bisect_left([chosen(kind, layers) for layers in range(1, most)], True, key=fits)
            if too_few + 1 < most and "train.recompute" not in self.fixed:
                yield chosen(kind, too_few + 1)

    def _fitting_gib(self, config: Config, ranks: int) -> float | None:
        """Of the fullest rank, if that fits."""
        gib = max(stage.total_gib for stage in stage_memory(config, self.model, ranks))
        self.least_gib = min(self.least_gib, gib)
        return gib if gib <= USABLE_SHARE * self.machines.card.gib else None

    def _fits_the_hosts(self, config: Config, split: GpuSplit) -> bool:
        cluster = Cluster.of(replace(self.machines, server_nodes=split.server_nodes), config, split.ranks)
        needed = sum(host_memory_gib(config, self.model, cluster, split.colocated).values())
        self.least_host_gib = min(self.least_host_gib, needed)
        return needed <= USABLE_SHARE * cluster.node_memory_gib

    def _best_servers(self, split: GpuSplit) -> tuple[float, Settings] | None:
        """Their seconds for a step, and their settings. None if no size of server fits."""
        if not split.server_gpus:
            return 0.0, {}
        config = self.config
        model = self.model
        card = self.machines.card
        options: list[tuple[float, Settings]] = []
        on_a_node = min(split.server_gpus, self.machines.gpus_per_node)
        longest = longest_sequence(config, model)
        for settings in self._combinations({"server.tensor": POWERS}):
            tensor = settings["server.tensor"]
            if tensor > on_a_node and options:  # a server spans nodes only where it must, since that is slower
                break
            try:
                placement = place_servers(config.changed(settings), on_a_node, nodes=split.server_gpus // on_a_node)
            except SettingError:
                continue
            memory = ServerMemory.of(config, model, card.gib, split.colocated, tensor)
            has_room = memory.tokens_of_a_replica >= longest and memory.cached_tokens >= FEW_SEQUENCES * longest
            if has_room and not any(server_size_conflicts(tensor, config.server.args, model)):
                seconds = rollout_seconds(config, model, self.workload, card, memory, len(placement.tensor_sizes))
                options.append((seconds, settings | {"rollout.colocate": split.colocated}))
        return min(options, key=lambda option: option[0], default=None)

    def _parallel_sizes(self, ranks: int) -> Iterator[Settings]:
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
        options = {
            "parallel.tensor": [size for size in POWERS if size <= self.machines.gpus_per_node],
            "parallel.pipeline": [size for size in divisors if size <= 16],
            "parallel.virtual_pipeline": [1],
            "parallel.context": POWERS[:4],
            "parallel.expert": POWERS if self.model.experts else [1],
        }
        for sizes in self._combinations(options):
            sizes["parallel.sequence"] = self.fixed.get("parallel.sequence", sizes["parallel.tensor"] > 1)
            parallel = self.config.changed(sizes).parallel
            if not any(rank_conflicts(parallel, ranks)) and not any(layout_conflicts(parallel, self.model)):
                yield sizes

    def _combinations(self, options: dict[str, Any]) -> Iterator[Settings]:
        values = ([self.fixed[key]] if key in self.fixed else choices for key, choices in options.items())
        return (dict(zip(options, combination)) for combination in product(*values))

    def _plan(self, split: GpuSplit, settings: Settings, generating: float) -> LayoutPlan | None:
        config = self.config.changed(settings)
        model = self.model
        if (memory_gib := self._fitting_gib(config, split.ranks)) is None:
            return None
        gpus = self.machines.gpus_per_node
        minibatch = Minibatch.of(config, model, self.workload, split.ranks // config.parallel.ranks_per_replica)
        time = UpdateModel(config, model, split.ranks, self.machines.card, gpus, minibatch).time()
        sizes = (config.parallel.pipeline, config.parallel.context, config.parallel.expert)
        updating = time.of_a_step(config) * UNEVENNESS ** sum(size > 1 for size in sizes)
        step = max(updating, generating) if config.rollout.max_staleness else updating + generating
        if split.colocated:  # the weights and the optimizer's state go to the host and back
            shard = shard_of(config.parallel, model, split.ranks, stage=0)
            state = shard.parameters * value_bytes(config) + shard.optimized * optimizer_bytes(config)
            step += 2 * state / hardware.PCIE_BYTES_A_SECOND
        return LayoutPlan(settings, split, memory_gib, minibatch, time, updating, generating, step)
