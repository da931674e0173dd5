"""Megatron's distributed AdamW, stepped so that a non-finite gradient changes nothing on any rank."""

import math
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32

from megatron_rl.config.schema import AdamConfig
from megatron_rl_patches import megatron_norm


class Optimizer:
    def __init__(self, chunks: list[Any], adam: AdamConfig) -> None:
        """Call after the weights are loaded: the float32 master copy is taken here."""
        megatron_norm.install()
        self.adam, self.updates = adam, 0
        config = OptimizerConfig(
            lr=adam.lr,
            adam_beta1=adam.betas[0],
            adam_beta2=adam.betas[1],
            adam_eps=adam.eps,
            weight_decay=adam.weight_decay,
            bf16=chunks[0].config.bf16,
            params_dtype=chunks[0].config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=chunks[0].ddp_config.overlap_param_gather,
        )
        self.megatron = get_megatron_optimizer(config, chunks)
        chained = getattr(self.megatron, "chained_optimizers", [self.megatron])
        self.parts = [part for part in chained if not part.is_stub_optimizer]  # dense weights, then experts
        for group in self.megatron.param_groups:
            group["weight_decay"] = adam.weight_decay * group["wd_mult"]  # otherwise only Megatron's scheduler does
            if "fused" in group:  # torch's AdamW
                group["fused"] = True

    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping, which is the same on all ranks."""
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        for group in self.megatron.param_groups:
            group["lr"] = lr
        for part in self.parts:
            if self.adam.clip_grad is not None and (parameters := part.get_parameters()):
                clip_grad_by_total_norm_fp32(parameters, self.adam.clip_grad, norm)
        self.megatron.step_with_ready_grads()
        self.updates += 1
        return norm

    def set_update_count(self, updates: int) -> None:
        """Also creates AdamW's moments where no step has yet, since checkpoints need them."""
        self.updates = updates
        for adam in (part.optimizer for part in self.parts):
            for group in adam.param_groups:
                for parameter in group["params"]:
                    state = adam.state[parameter]
                    state |= {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq") if key not in state}
                    if isinstance(adam, torch.optim.AdamW):
                        state["step"] = torch.tensor(float(updates), device=parameter.device)
                    else:  # Transformer Engine and apex count by group
                        group["step"] = updates

    def state_tensors(self) -> list[torch.Tensor]:
        """Master weights and moments."""
        adams = [part.optimizer for part in self.parts]
        masters = [parameter for adam in adams for group in adam.param_groups for parameter in group["params"]]
        return masters + [v for adam in adams for state in adam.state.values() for k, v in state.items() if k != "step"]
