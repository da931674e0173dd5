"""A loss with a KL term, as in the GRPO paper.  algorithm: {loss_fn: examples/ideas/kl_loss.py:ppo_with_kl}"""

import torch
from torch import Tensor


def ppo_with_kl(
    logprobs: Tensor,
    old_logprobs: Tensor,
    ref_logprobs: Tensor,
    advantages: Tensor,
    *,
    kl_coef: float = 0.001,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
    clip_ratio_c: float | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()
    loss = torch.maximum(-ratio * advantages, -ratio.clamp(clip_low_threshold, clip_high_threshold) * advantages)
    if clip_ratio_c is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -clip_ratio_c * advantages), loss)
    drift = (ref_logprobs - logprobs).clamp(-20, 20)
    kl = (drift.exp() - drift - 1).clamp(max=10)
    return loss + kl_coef * kl, {"kl": kl}
