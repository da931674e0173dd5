"""Per-token losses. Each runs inside the fused head, on one chunk of response tokens.

A loss names the tensors it needs from `LOSS_INPUTS`. They have the shape [tokens], or for top tokens [tokens, K]. Its
keyword-only parameters are its `loss_fn_config` keys.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.data.columns.token_sets import TOPS
from megatron_rl.data.rollout_format import optional_columns

# The head computes logprobs, entropy, turn_log_ratio and logprobs_at_*. Any other name is a column of the sequences.
LOSS_INPUTS = (
    *("logprobs", "old_logprobs", "advantages", "entropy", "turn_log_ratio", "ref_logprobs", "sampler_logprobs"),
    *optional_columns(),
    *(name for top in TOPS for name in top),
)
WITH_GRADIENT = ("logprobs", "entropy", *(top.scored for top in TOPS))
SAMPLER_TOP_TOKENS = 8  # unless a loss's `top_tokens` says otherwise
NEGLIGIBLE_MASS = 1e-5  # below this, one less a sum of probabilities is mostly rounding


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


def dppo(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, *, delta_low: float = 0.2, delta_high: float = 0.2
) -> Tensor:
    too_low, too_high = moved_too_far(logprobs, sampler_logprobs, advantages, delta_low, delta_high)
    return -ratio(logprobs - sampler_logprobs) * advantages * ~(too_low | too_high)


def moved_too_far(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, delta_low: float, delta_high: float
) -> tuple[Tensor, Tensor]:
    """Where a probability has already fallen, or risen, by more than its limit in the advantage's direction."""
    moved = logprobs.detach().exp() - sampler_logprobs.exp()
    return (advantages < 0) & (-moved > delta_low), (advantages > 0) & (moved > delta_high)


def score_centering(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    logprobs_at_sampler_top: Tensor,
    sampler_top_logprobs: Tensor,
    *,
    clip_low_threshold: float = 0.5,
    clip_high_threshold: float = 5.0,
    top_tokens: int = SAMPLER_TOP_TOKENS,  # it sets the width of the last two inputs
) -> Tensor:
    """Importance sampling within a band of ratios, less what that adds to the gradient whatever the advantage."""

    def in_band(ratios: Tensor) -> Tensor:
        return ((ratios >= clip_low_threshold) & (ratios <= clip_high_threshold)).to(logprobs.dtype)

    def tail(top_logprobs: Tensor) -> Tensor:
        return (1 - top_logprobs.exp().sum(1, keepdim=True)).clamp(min=NEGLIGIBLE_MASS)

    with torch.no_grad():
        sampled_ratio = ratio(logprobs - sampler_logprobs)
        weight = sampled_ratio * in_band(sampled_ratio)
        top_ratios = ratio(logprobs_at_sampler_top - sampler_top_logprobs)
        tail_ratio = tail(logprobs_at_sampler_top) / tail(sampler_top_logprobs)
        centre = logprobs_at_sampler_top.exp() * (in_band(top_ratios) - in_band(tail_ratio))
    return -advantages * (weight * logprobs - (centre * logprobs_at_sampler_top).sum(1))


def teacher_divergence(logprobs_at_teacher_top: Tensor, teacher_top_logprobs: Tensor) -> Tensor:
    """The forward KL, over only the teacher's likeliest tokens. Distillation adds it to the loss."""
    return (teacher_top_logprobs.exp() * (teacher_top_logprobs - logprobs_at_teacher_top)).sum(1)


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
    "dppo": dppo,
    "score_centering": score_centering,
    "cross_entropy": cross_entropy,
}
