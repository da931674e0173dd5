"""Estimates what a job needs of its cluster: GPU memory for ranks and servers, host memory and disk."""

import math
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_rl.algorithms.loss_config import takes_reference
from megatron_rl.config.load import Finding
from megatron_rl.config.schema import Config, TrainConfig
from megatron_rl.config.server_flags import STATE_RATIO_FLAG, attention_replicas, flag_value
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.lora import lora_for
from megatron_rl.planning import layout
from megatron_rl.planning.cluster import Cluster, Servers
from megatron_rl.planning.memory import (
    GIB,
    USABLE_SHARE,
    optimizer_bytes,
    parameter_count,
    shard_of,
    stage_memory,
    trained_shard,
    value_bytes,
)
from megatron_rl.runtime.errors import counted

OWN_CARD_FRACTION = 0.85  # about what SGLang takes for weights and cache when a card is its own
STATE_RATIO = 0.9  # SGLang's default for the memory of delta nets' states over that of keys and values
FEW_SEQUENCES = 8  # a cache that holds fewer at full length makes a server generate them nearly one by one
PROCESS_GIB = 4  # an allowance for the Python, torch and CUDA libraries of a rank or a server
SAVED_OPTIMIZER_BYTES = 12  # for each parameter: a float32 master weight and two moments
# Two moments, and a master weight and gradient that are pinned, in blocks that torch rounds up to a power of two.
OFFLOADED_OPTIMIZER_BYTES = 8 + 2 * 8


@dataclass
class Capacity:
    facts: list[tuple[str, str]] = field(default_factory=list)
    refusals: list[Finding] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    host_gib: float = 0.0


def estimate_capacity(
    config: Config, model: Architecture, cluster: Cluster, servers: Servers, checkpoints_on_disk: int
) -> Capacity:
    capacity = Capacity()
    if cluster.gpus_per_node:
        _ranks(capacity, config, model, cluster)
        for size in sorted(set(servers.tensor_sizes)):
            _servers_of_one_size(capacity, config, model, cluster, servers, size)
    _host(capacity, config, model, cluster, servers)
    _disk(capacity, config, model, checkpoints_on_disk)
    return capacity


def _further_recompute(train: TrainConfig) -> str:
    if train.recompute != "full":
        return "train.recompute=full, "
    if train.recompute_layers:
        return "train.recompute_layers=null, "
    return "train.keep_attention=false, " if train.keep_attention else ""


def _ranks(capacity: Capacity, config: Config, model: Architecture, cluster: Cluster) -> None:
    stages = stage_memory(config, model, cluster.ranks)
    capacity.facts.append(("rank memory", "\n".join(f"stage {i}: {stage}" for i, stage in enumerate(stages))))
    if (most := max(stage.total_gib for stage in stages)) > cluster.card_gib:
        offload = "" if config.optimizer.offload else "optimizer.offload, "
        recompute = _further_recompute(config.train)
        capacity.cautions.append(
            f"this layout will not fit: about {most:.0f} GiB on a rank, and a card has {cluster.card_gib:.0f}. "
            f"Use more ranks or more parallelism, {recompute}{offload}or a lower train.max_tokens_per_microbatch"
            "; `megatron-rl plan` finds a layout that fits"
        )


@dataclass
class ServerMemory:
    """In bytes, on each of a server's GPUs."""

    fraction: float  # of the card
    room: float
    weights: float
    token_bytes: float
    state_ratio: float

    @classmethod
    def of(cls, config: Config, model: Architecture, card_gib: float, colocated: bool, tensor: int) -> "ServerMemory":
        default = layout.COLOCATED_MEMORY_FRACTION if colocated else OWN_CARD_FRACTION
        fraction = float(flag_value(config.server.args, "--mem-fraction-static") or default)
        state_ratio = float(flag_value(config.server.args, STATE_RATIO_FLAG) or STATE_RATIO) if model.delta_net else 0
        # Under data-parallel attention each group of ranks holds all of the attention, and caches only its own tokens.
        replicas = min(attention_replicas(config.server.args), tensor)
        rules = (rule for layer in model.layers for rule in layer.attention.rules(model.hidden_size))
        repeated = (replicas - 1) * sum(math.prod(shape) for rule in rules for shape in rule.tensors.values())
        weights = (parameter_count(model) + repeated) * value_bytes(config) / tensor
        cached = sum(layer.attention.cached_values(tensor // replicas) for layer in model.layers) / replicas
        return cls(fraction, fraction * card_gib * GIB, weights, cached * value_bytes(config), state_ratio)

    @property
    def cache(self) -> float:
        return max(self.room - self.weights, 0) / (1 + self.state_ratio)

    @property
    def cached_tokens(self) -> int:
        return int(self.cache / self.token_bytes)


def _servers_of_one_size(
    capacity: Capacity, config: Config, model: Architecture, cluster: Cluster, servers: Servers, tensor: int
) -> None:
    memory = ServerMemory.of(config, model, cluster.card_gib, servers.colocated, tensor)
    fraction, room, weights, state_ratio = memory.fraction, memory.room, memory.weights, memory.state_ratio
    cache, cached_tokens, longest = memory.cache, memory.cached_tokens, layout.longest_sequence(config, model)

    count = counted(servers.tensor_sizes.count(tensor), "colocated server" if servers.colocated else "server")
    sizes = f"weights {weights / GIB:.1f} GiB and KV cache {cache / GIB:.1f} GiB a GPU, for {cached_tokens:,} tokens"
    if state_ratio:
        sizes += f", and {cache * state_ratio / GIB:.1f} GiB for the delta nets' states"
    capacity.facts.append(("servers", f"{count} of {counted(tensor, 'GPU')}: {sizes}"))
    if flag_value(config.server.args, "--cpu-offload-gb"):
        return  # the figures above then say little
    if flag_value(config.server.args, "--quantization"):
        weights /= 4  # at best
        cached_tokens = replace(memory, weights=weights).cached_tokens
    if (flag_value(config.server.args, "--kv-cache-dtype") or "").startswith("fp8"):
        cached_tokens *= 2
    mend = "Raise server.tensor, use larger cards, or raise --mem-fraction-static in server.args"
    # A fraction that we only guess at is no ground for a refusal.
    known = servers.colocated or flag_value(config.server.args, "--mem-fraction-static")
    if weights >= (room if known else cluster.card_gib * GIB):
        share = f"{fraction:.0%} of a card's {cluster.card_gib:.0f} GiB"
        problem = f"a server of {counted(tensor, 'GPU')} needs {weights / GIB:.0f} GiB on each for its weights alone"
        capacity.refusals.append(Finding("server.tensor", f"{problem}, and has {share}. {mend}"))
    elif cached_tokens < FEW_SEQUENCES * longest:
        capacity.cautions.append(
            f"the KV cache probably will not fit: beside its weights, a server of {counted(tensor, 'GPU')} has room "
            f"for {cached_tokens / longest:.1f} sequences of {longest:,} tokens. {mend}"
        )


def host_memory_gib(config: Config, model: Architecture, cluster: Cluster, colocated: bool) -> dict[str, float]:
    """For the node whose ranks hold the largest stage."""
    shards = [shard_of(config.parallel, model, cluster.ranks, stage) for stage in range(config.parallel.pipeline)]
    shard, size = max(shards, key=lambda shard: shard.parameters), value_bytes(config)
    trained, has_critic = (
        trained_shard(config, model, cluster.ranks, shards.index(shard)),
        config.algorithm.advantage == "gae",
    )
    optimized = trained.optimized + has_critic * shard.optimized
    rank = {"processes": PROCESS_GIB * GIB * (1 + colocated), "checkpoints": optimized * (size + SAVED_OPTIMIZER_BYTES)}
    if colocated or (has_critic and config.critic.offload is not False):
        rank["offload"] = (1 + has_critic) * shard.parameters * size + optimized * optimizer_bytes(config)
    if config.optimizer.offload and cluster.gpus_per_node:
        rank["optimizer"] = optimized * OFFLOADED_OPTIMIZER_BYTES
    if takes_reference(config.algorithm) and (config.algorithm.reference or not config.model.lora):
        rank["KL reference"] = shard.parameters * size
    return {name: amount * cluster.ranks_per_node / GIB for name, amount in rank.items()}


def _host(capacity: Capacity, config: Config, model: Architecture, cluster: Cluster, servers: Servers) -> None:
    node = host_memory_gib(config, model, cluster, servers.colocated)
    total, terms = sum(node.values()), ", ".join(f"{name} {gib:.0f}" for name, gib in node.items())
    capacity.host_gib = total
    capacity.facts.append(("host memory", f"up to {total:.0f} GiB on a trainer node ({terms})"))
    if total > USABLE_SHARE * cluster.node_memory_gib:
        capacity.cautions.append(
            f"host memory probably will not fit: up to {total:.0f} GiB on a node, which has "
            f"{cluster.node_memory_gib:.0f}. Train on more nodes, or ask for more memory"
        )


def _disk(capacity: Capacity, config: Config, model: Architecture, checkpoints_on_disk: int) -> None:
    export = parameter_count(model) * value_bytes(config) / GIB
    trained = sum(lora_for(config.model.lora, model).parameters) if config.model.lora else parameter_count(model)
    trained += parameter_count(model) if config.algorithm.advantage == "gae" else 0
    checkpoint = trained * (value_bytes(config) + SAVED_OPTIMIZER_BYTES) / GIB
    saves = config.run.steps // config.checkpoint.every + 1 if config.checkpoint.every else 0
    at_once = min(saves, config.checkpoint.keep + 1) + bool(
        config.checkpoint.keep_best
    )  # the oldest goes only when the next is complete
    copies = 2 if config.sync.method == "folder" and config.needs_servers else 0
    total = at_once * checkpoint + (1 + copies) * export
    capacity.facts.append(("disk", f"{checkpoint:.1f} GiB for a checkpoint, and up to {total:.1f} GiB in run.dir"))
    folder = Path(config.run.dir).absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    free = shutil.disk_usage(existing).free / GIB
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        capacity.cautions.append(f"run.dir: {existing} is not a folder that can be written here; choose another")
    elif total - checkpoints_on_disk * checkpoint > free:
        capacity.cautions.append(
            f"run.dir needs up to {total:.0f} GiB, and its file system has {free:.0f} GiB free; "
            "choose another run.dir, or lower checkpoint.keep"
        )
