"""Builds this rank's chunks of Megatron's GPTModel, wrapped in its DDP."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from megatron_rl.config.schema import ModelConfig, ParallelConfig, TrainConfig
from megatron_rl.models import mapping
from megatron_rl.models.architecture import Architecture
from megatron_rl.planning import layout
from megatron_rl.policy.backend import Backend
from megatron_rl.policy.layers import PackedAttention, RMSNorm
from megatron_rl.runtime.world import World


def initialize_groups(world: World, parallel: ParallelConfig) -> None:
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


def transformer_config(
    model: Architecture, settings: ModelConfig, parallel: ParallelConfig, train: TrainConfig, backend: Backend
) -> TransformerConfig:
    dtype, interleaved = getattr(torch, settings.dtype), parallel.virtual_pipeline > 1
    options: dict[str, Any] = {}
    if parallel.pipeline > 1:
        stages = [["decoder"] * count for count in layout.layers_per_chunk(model.layers, parallel)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        options |= {"pipeline_model_parallel_layout": stages}
    if model.experts:
        options |= {
            "num_moe_experts": model.experts,
            "moe_ffn_hidden_size": model.ffn_size,
            "moe_router_topk": model.experts_per_token,
            "moe_router_pre_softmax": not model.normalize_top_experts,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",
        }
    if train.recompute == "full":
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    if train.recompute == "attention":
        options |= {"recompute_granularity": "selective"}
    if settings.fp8:
        options |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}  # stateless, so checkpoints do not change
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_size,
        qk_layernorm=model.qk_norm,
        add_qkv_bias=model.qkv_bias,
        add_bias_linear=False,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=layout.uses_sequence_parallel(parallel, model),
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.virtual_pipeline if interleaved else None,
        overlap_p2p_comm=interleaved,
        batch_p2p_comm=not interleaved,
        context_parallel_size=parallel.context,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=layout.expert_tensor_size(parallel),
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=backend.transformer_engine and model.experts > 0,
        transformer_impl="transformer_engine" if backend.transformer_engine else "local",
        bias_activation_fusion=backend.transformer_engine,
        gradient_accumulation_fusion=backend.fused_weight_gradients,
        # With this, and no token count given at finalisation, neither the schedule nor DDP rescales the loss.
        calculate_per_token_loss=True,
        **options,
    )


def layer_spec(config: TransformerConfig) -> tuple[Any, Any]:
    """One layer's spec, and the final norm's class."""
    shape = {"num_experts": config.num_moe_experts, "qk_layernorm": config.qk_layernorm}
    if config.transformer_impl == "transformer_engine":
        from megatron.core.extensions.transformer_engine import TENorm

        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(moe_grouped_gemm=True, **shape)
        attention = spec.submodules.self_attention.submodules
        flat = attention.core_attention if config.context_parallel_size == 1 and config.bf16 else None
        attention.core_attention = functools.partial(PackedAttention, flat_attention=flat)
        return spec, TENorm
    spec = gpt_layer_specs.get_gpt_layer_local_spec(moe_grouped_gemm=False, normalization="RMSNorm", **shape)
    attention = spec.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    if config.num_moe_experts:  # Transformer Engine fuses this norm only into a dense MLP
        del spec.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    return spec, RMSNorm


def build_chunks(
    config: TransformerConfig, model: Architecture, parallel: ParallelConfig, device: torch.device
) -> list[DistributedDataParallel]:
    spec, final_norm = layer_spec(config)
    ddp_config = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=parallel.overlap_grad_reduce,
        overlap_param_gather=parallel.overlap_param_gather,
    )
    chunks = []
    for stage in range(parallel.virtual_pipeline) if parallel.virtual_pipeline > 1 else [None]:
        gpt = GPTModel(
            config,
            TransformerBlockSubmodules([spec] * get_num_layers_to_build(config, stage), final_norm),
            vocab_size=layout.padded_vocab_size(model.vocab_size, parallel.tensor),
            max_sequence_length=model.max_positions,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=model.tied_embeddings,
            position_embedding_type="none",  # PackedAttention rotates
            vp_stage=stage,
        ).to(device, config.params_dtype)
        for parameter in gpt.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        chunks.append(DistributedDataParallel(config, ddp_config, gpt))
    return chunks


def held_pieces(chunks: list[Any], model: Architecture) -> list[tuple[torch.Tensor, list[mapping.Piece]]]:
    experts_here = model.experts // parallel_state.get_expert_model_parallel_world_size()
    first_expert = experts_here * parallel_state.get_expert_model_parallel_rank()
    dense_shard = parallel_state.get_tensor_model_parallel_rank()
    expert_shard = parallel_state.get_expert_tensor_parallel_rank()
    held = []
    for gpt in (chunk.module for chunk in chunks):
        for name, parameter in gpt.named_parameters():
            place = mapping.locate(name, model, gpt.decoder.layers[0].layer_number - 1, first_expert)
            shard = dense_shard if place.expert is None else expert_shard
            held.append((parameter, mapping.pieces(place, model, tuple(parameter.shape), shard)))
    return held
