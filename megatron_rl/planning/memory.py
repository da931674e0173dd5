"""Estimates a trainer rank's GPU memory. tests/planning/test_memory.py holds it to traces of the real allocator."""

import math
from dataclasses import dataclass

from megatron_rl.config.schema import Config, ParallelConfig
from megatron_rl.data.packing import KEYS_PER_BUDGET
from megatron_rl.kernels.head import HEAD_CHUNK_ROWS
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_kinds import Experts, Layer
from megatron_rl.models.weight_rules import Split
from megatron_rl.planning import layout

GIB = 2**30
RUNTIME_GIB = 4  # an allowance for the CUDA context, NCCL's buffers and fragmentation


@dataclass
class RankMemory:
    """In bytes, at the update's peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    workspace: float

    @property
    def total_gib(self) -> float:
        return sum(vars(self).values()) / GIB + RUNTIME_GIB

    def __str__(self) -> str:
        terms = ", ".join(f"{name} {size / GIB:.1f}" for name, size in vars(self).items())
        return f"{self.total_gib:.1f} GiB ({terms}, runtime {RUNTIME_GIB})"


@dataclass
class Load:
    """The largest microbatch on a rank, and how many microbatches an update has."""

    tokens: float
    keys: float  # that attention gathers; 0 where it reads them in place
    scored_rows: float
    microbatches: float = float("inf")


@dataclass
class Shard:
    """The parameters on one rank of a pipeline stage."""

    layers: list[Layer]
    dense: float
    experts: float
    optimized: float  # the share of both for which this rank keeps the optimizer's state

    @property
    def parameters(self) -> float:
        return self.dense + self.experts


def value_bytes(config: Config) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4


def shard_of(parallel: ParallelConfig, model: Architecture, ranks: int, stage: int) -> Shard:
    tensor, expert_split = parallel.tensor, parallel.expert * layout.expert_tensor_size(parallel)
    layers = layout.layers_of_stage(model, parallel, stage)
    first, last = stage == 0, stage == parallel.pipeline - 1
    tables = (first or last) if model.tied_embeddings else first + last
    dense: float = tables * _vocabulary_rows(parallel, model) * model.hidden_size
    if last:
        dense += model.hidden_size  # the final norm
    experts = 0.0
    for rule in (rule for layer in layers for rule in layer.rules(model.hidden_size)):
        size = sum(map(math.prod, rule.tensors.values()))
        if rule.experts:
            experts += rule.experts * size / expert_split
        else:
            dense += size if rule.split == Split.NONE else size / tensor
    stage_ranks = ranks // parallel.pipeline
    return Shard(layers, dense, experts, dense / (stage_ranks // tensor) + experts / (stage_ranks // expert_split))


def parameter_count(model: Architecture) -> float:
    return shard_of(ParallelConfig(), model, ranks=1, stage=0).parameters


def fullest_load(config: Config, model: Architecture) -> Load:
    """The most that packing can put into a microbatch, whatever the lengths turn out to be."""
    context, budget = config.parallel.context, config.train.max_tokens_per_microbatch
    longest = layout.longest_sequence(config, model)
    tokens = max(budget, longest / context)  # a longer sequence goes alone
    if config.train.share_prefixes:
        return Load(tokens, max(KEYS_PER_BUDGET * budget * context, longest), scored_rows=tokens)
    return Load(tokens, 1.5 * tokens * context if context > 1 else 0, scored_rows=tokens)


def stage_memory(config: Config, model: Architecture, ranks: int, load: Load | None = None) -> list[RankMemory]:
    """For one rank of each pipeline stage."""
    size, result = value_bytes(config), []
    for stage in range(config.parallel.pipeline):
        shard = shard_of(config.parallel, model, ranks, stage)
        activations, workspace = max(_peaks(config, model, load or fullest_load(config, model), shard, stage), key=sum)
        result.append(
            RankMemory(
                weights=shard.parameters * size,
                gradients=shard.parameters * 4,
                optimizer=shard.optimized * (12 if size == 2 else 8),  # two moments, and a master copy of bfloat16
                activations=activations * size,
                workspace=workspace * size,
            )
        )
    return result


def _peaks(config: Config, model: Architecture, load: Load, shard: Shard, stage: int) -> list[tuple[float, float]]:
    """Activations and workspace, counted in values, at each moment that can be the peak."""
    parallel, recomputes = config.parallel, config.train.recompute == "full"
    layers = [_Widths(config, model, layer) for layer in shard.layers]
    microbatch = load.tokens * sum(widths.residual if recomputes else widths.kept_by_a_layer for widths in layers)
    in_flight = parallel.pipeline - stage if parallel.virtual_pipeline == 1 else 1.5 * parallel.pipeline
    kept = microbatch * min(in_flight, load.microbatches)

    peaks = []
    for widths in layers:
        in_mlp = load.tokens * (widths.mlp_backward + recomputes * widths.kept_by_a_layer)
        in_attention = load.tokens * (widths.attention_backward + recomputes * widths.kept_by_attention)
        peaks += [(kept, in_mlp), (kept, in_attention + load.keys * widths.gathered_key_backward)]
    vocabulary_rows = _vocabulary_rows(parallel, model)
    if stage == parallel.pipeline - 1:
        chunk = min(config.train.head_chunk_tokens or HEAD_CHUNK_ROWS, load.scored_rows)
        copies = 3 if config.train.logits_dtype == "float32" and value_bytes(config) == 2 else 1
        hidden_states = 2 * (load.scored_rows * model.hidden_size + load.tokens * _residual_width(parallel, model))
        peaks.append((kept, chunk * vocabulary_rows * copies + hidden_states))
    if stage == 0:  # the embedding's gradient comes last, when its microbatch's activations are gone
        peaks.append((kept - microbatch, (vocabulary_rows + 2 * load.tokens) * model.hidden_size))
    return peaks


class _Widths:
    """Values for each token on a rank. The factors count the tensors that Megatron's layers keep or make."""

    def __init__(self, config: Config, model: Architecture, layer: Layer) -> None:
        parallel, tensor = config.parallel, config.parallel.tensor
        fused = config.model.layers == "transformer_engine" or config.model.fp8
        self.residual, qk_norm = _residual_width(parallel, model), layer.attention.qk_norm
        query = max(layer.attention.heads / tensor, 1) * layer.attention.head_size
        key = max(layer.attention.kv_heads / tensor, 1) * layer.attention.head_size
        ffn, routed = layer.mlp.width / tensor, 0.0
        if isinstance(layer.mlp, Experts):
            ffn *= layer.mlp.per_token
            routed = layer.mlp.per_token * model.hidden_size / (tensor if parallel.expert > 1 else 1)

        # The rotated query and key, the value and the output; the norms of query and key keep their inputs too.
        attention = (2 + qk_norm * (1 if fused else 2)) * (query + key)
        attention -= key * (config.train.recompute == "attention" and qk_norm)
        self.kept_by_attention = 2 * self.residual + attention
        self.kept_by_a_layer = self.kept_by_attention + 2 * self.residual + (3 if fused else 5) * ffn + routed

        self.mlp_backward = 2 * model.hidden_size + 2 * ffn + 2 * routed
        self.attention_backward = 2 * self.residual + 4 * query
        # Keys and values with their gradients, which flash attention first computes for every query head.
        self.gathered_key_backward = 4 * key + 2 * query * (query > key)


def _vocabulary_rows(parallel: ParallelConfig, model: Architecture) -> int:
    return layout.padded_vocab_size(model.vocab_size, parallel.tensor) // parallel.tensor


def _residual_width(parallel: ParallelConfig, model: Architecture) -> float:
    return model.hidden_size / (parallel.tensor if layout.uses_sequence_parallel(parallel, model) else 1)
