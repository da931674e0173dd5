"""Per-token losses. Each runs inside the fused head, on one chunk of response tokens.

A loss names the tensors it needs, all of shape [tokens], from `LOSS_INPUTS`. Its keyword-only
parameters are its `loss_fn_config` keys.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.data.rollout_format import optional_columns

# The head computes logprobs, entropy and turn_log_ratio. Any other name here is a column of the sequences.
LOSS_INPUTS = (
    *("logprobs", "old_logprobs", "advantages", "entropy", "turn_log_ratio", "ref_logprobs", "sampler_logprobs"),
    *optional_columns(),
)


def ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-20, 20).exp()


def _clipped_surrogate(r: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return torch.maximum(-r * advantages, -r.clamp(low, high) * advantages)


def ppo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
) -> Tensor:
    return _clipped_surrogate(ratio(logprobs - old_logprobs), advantages, clip_low_threshold, clip_high_threshold)


def dual_clip(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
    clip_ratio_c: float = 3.0,
) -> Tensor:
    loss = _clipped_surrogate(ratio(logprobs - old_logprobs), advantages, clip_low_threshold, clip_high_threshold)
    return torch.where(advantages < 0, torch.minimum(loss, -clip_ratio_c * advantages), loss)


def cispo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.0,
    clip_high_threshold: float = 5.0,
) -> Tensor:
    weight = ratio(logprobs - old_logprobs).clamp(clip_low_threshold, clip_high_threshold)
    return -weight.detach() * advantages * logprobs


def gspo(
    logprobs: Tensor,
    turn_log_ratio: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.9997,
    clip_high_threshold: float = 1.0004,
) -> Tensor:
    r = ratio(turn_log_ratio + (logprobs - logprobs.detach()))
    return _clipped_surrogate(r, advantages, clip_low_threshold, clip_high_threshold)


def sapo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, tau_pos: float = 1.0, tau_neg: float = 1.05
) -> Tensor:
    tau = torch.full_like(advantages, tau_neg).masked_fill(advantages > 0, tau_pos)
    return -4 / tau * torch.sigmoid(tau * (ratio(logprobs - old_logprobs) - 1)) * advantages


def importance_sampling(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -ratio(logprobs - old_logprobs) * advantages


def cross_entropy(logprobs: Tensor) -> Tensor:
    return -logprobs


LOSSES: dict[str, Callable[..., Tensor]] = {
    "ppo": ppo,
    "regular": ppo,
    "dual_clip": dual_clip,
    "cispo": cispo,
    "gspo": gspo,
    "sapo": sapo,
    "importance_sampling": importance_sampling,
    "cross_entropy": cross_entropy,
}
