"""Runs every kernel that a model needs on CUDA against plain torch, before its weights are loaded."""

import torch

from megatron_rl.config.schema import ParallelConfig
from megatron_rl.kernels import checks, rows_triton
from megatron_rl.kernels.delta_rule import check_delta_net
from megatron_rl.kernels.head import check_row_kernels
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.attention_kinds import Attention, DeltaNet, LatentAttention
from megatron_rl.models.mlp_kinds import DenseMLP, Experts
from megatron_rl.planning.layout import expert_tensor_size
from megatron_rl.policy.swiglu import check_swiglu


def check_kernels(
    device: torch.device, dtype: torch.dtype, model: Architecture, parallel: ParallelConfig, share_prefixes: bool
) -> None:
    check_row_kernels(rows_triton, device)
    checks.check_norm(device, dtype, model.hidden_size, model.zero_centred_norms)
    checks.check_attention(device, dtype, model.attention.head_size, share_prefixes or parallel.context > 1)
    for kind in model.kinds:
        match kind:
            case Attention():
                checks.check_rotation(device, dtype, kind, model.zero_centred_norms)
            case LatentAttention():
                checks.check_norm(device, dtype, kind.kv_rank, model.zero_centred_norms)
            case DeltaNet():
                check_delta_net(device, dtype, kind)
            case DenseMLP():
                check_swiglu(device, dtype, kind.width // parallel.tensor, weighted=False)
            case Experts():
                checks.check_experts(device, dtype, model.hidden_size, kind.per_token)
                check_swiglu(device, dtype, kind.width // expert_tensor_size(parallel), weighted=True)
                if kind.shared_width:
                    check_swiglu(device, dtype, kind.shared_width // parallel.tensor, weighted=False)
