"""Estimates a rank's GPU memory. Weight and optimizer terms are exact up to padding; the others are rough."""

from dataclasses import dataclass

from megatron_rl.config import layout
from megatron_rl.config.architecture import Architecture
from megatron_rl.config.schema import Config

GIB = 2**30
CARD_GIB = {"H100": 79.6, "H200": 140.4}
RUNTIME_GIB = 4  # the CUDA context, NCCL's buffers and fragmentation


@dataclass
class RankMemory:
    """In bytes."""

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


def stage_memory(config: Config, model: Architecture, ranks: int) -> list[RankMemory]:
    """For one rank of each pipeline stage."""
    parallel, tensor = config.parallel, config.parallel.tensor
    size = 2 if config.model.dtype == "bfloat16" else 4
    vocabulary_rows = layout.padded_vocab_size(model.vocab_size, tensor) // tensor
    expert_split = parallel.expert * layout.expert_tensor_size(parallel)
    bias = model.qkv_bias * (model.heads + 2 * model.kv_heads) * model.head_size
    replicated = (2 + model.experts) * model.hidden_size + 2 * model.qk_norm * model.head_size
    dense_layer = (model.attention_parameters + bias + model.mlp_parameters * (not model.experts)) / tensor + replicated
    stage_ranks, result = ranks // parallel.pipeline, []
    for stage in range(parallel.pipeline):
        layers = sum(layout.layers_per_chunk(model.layers, parallel)[stage :: parallel.pipeline])
        first, last = stage == 0, stage == parallel.pipeline - 1
        tables = (first or last) if model.tied_embeddings else first + last
        dense = layers * dense_layer + (tables * vocabulary_rows + last) * model.hidden_size
        experts = layers * model.experts * model.mlp_parameters / expert_split
        sharded = dense / (stage_ranks // tensor) + experts / (stage_ranks // expert_split)
        head = 4096 * vocabulary_rows * (6 if config.train.logits_dtype == "float32" else size) * last
        embedding_gradient = vocabulary_rows * model.hidden_size * size * first
        result.append(
            RankMemory(
                weights=(dense + experts) * size,
                gradients=(dense + experts) * 4,
                optimizer=sharded * (12 if size == 2 else 8),  # two moments, and a master copy of bfloat16 weights
                activations=_activation_values(config, model, layers, stage) * size,
                workspace=head + embedding_gradient,
            )
        )
    return result


def _activation_values(config: Config, model: Architecture, layers: int, stage: int) -> float:
    parallel, rollout = config.parallel, config.rollout
    prompt = (config.data.max_prompt_tokens or 0) if config.environment.max_turns == 1 else model.max_positions
    longest = min(prompt + rollout.max_new_tokens, layout.context_tokens(config, model)) / parallel.context
    tokens = max(config.train.max_tokens_per_microbatch, longest)
    residual = model.hidden_size / (parallel.tensor if layout.uses_sequence_parallel(parallel, model) else 1)
    attention = 4 * (model.heads + model.kv_heads) * model.head_size
    mlp = 4 * model.ffn_size * max(model.experts_per_token, 1) + 3 * model.hidden_size * model.experts_per_token
    layer = 6 * residual + (attention + mlp) / parallel.tensor
    in_flight = parallel.pipeline - stage if parallel.virtual_pipeline == 1 else 1.5 * parallel.pipeline
    if config.train.recompute == "full":
        return tokens * (in_flight * layers * residual + 2 * layer)
    return tokens * in_flight * layers * layer
