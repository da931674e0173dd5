"""Warnings for runs that are going wrong. Each check yields at most one, from the metrics so far."""

import math
from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

from megatron_rl.config.schema import Config

WINDOW = 5

type MetricRows = list[dict[str, Any]]


def _series(history: MetricRows, name: str) -> list[float]:
    return [row[name] for row in history if row.get(name) is not None and math.isfinite(row[name])]


def _early_and_recent(history: MetricRows, name: str) -> tuple[float, float]:
    """NaN, with which no comparison holds, until there are enough steps."""
    values = _series(history, name)
    return (fmean(values[:WINDOW]), fmean(values[-WINDOW:])) if len(values) >= 2 * WINDOW else (math.nan, math.nan)


def _mostly(history: MetricRows, name: str, steps: int = WINDOW, share: float = 0.5) -> float | None:
    values = _series(history[-steps:], name)
    return fmean(values) if len(values) == steps and fmean(values) > share else None


def entropy_collapse(history: MetricRows, config: Config) -> Iterator[str]:
    early, recent = _early_and_recent(history, "train/entropy")
    if recent < 0.4 * early:
        yield (
            f"entropy fell from {early:.3g} in the first {WINDOW} steps to {recent:.3g} in the last {WINDOW}. Try a "
            "higher clip_high_threshold, algorithm.entropy_coef, algorithm.kl_penalty_coef or a lower optimizer.lr"
        )


def logprob_gap(history: MetricRows, config: Config) -> Iterator[str]:
    floor = config.logprob_gap_limit / 10  # rounding noise may triple and mean nothing
    early, recent = _early_and_recent(history, "rollout/logprob_gap")
    if recent > max(3 * early, floor):
        yield (
            f"the trainer/sampler logprob gap grew from {early:.3g} to {recent:.3g}. Try "
            "algorithm.correction.max_weight, train.logits_dtype: float32 or a lower rollout.max_staleness"
        )


def gradient_spike(history: MetricRows, config: Config) -> Iterator[str]:
    usual = [norm for norm in _series(history[-51:-1], "train/grad_norm") if norm > 0]
    latest = history[-1].get("train/grad_norm") or 0
    if len(usual) >= WINDOW and latest > 10 * median(usual):
        yield (
            f"the gradient norm is {latest:.3g}, against a recent median of {median(usual):.3g}. Try a lower "
            "optimizer.lr or optimizer.clip_grad, dual_clip, or algorithm.correction.veto_below"
        )


def tied_groups(history: MetricRows, config: Config) -> Iterator[str]:
    share = _mostly(history, "rollout/tied_group_fraction", share=0.75)
    if share and not config.algorithm.learns_from_ties:
        right = fmean(_series(history[-WINDOW:], "rollout/all_right_fraction") or [0])
        wrong = fmean(_series(history[-WINDOW:], "rollout/all_wrong_fraction") or [0])
        verdict = "too easy" if right > wrong else "too hard, or the reward is broken"
        yield (
            f"{share:.0%} of the last {WINDOW} steps' groups tied and gave no gradient; {right:.0%} were all right and "
            f"{wrong:.0%} all wrong. The prompts are {verdict}; read some with `megatron-rl rollouts`, and try "
            "rollout.drop_tied_groups or a higher rollout.samples_per_prompt"
        )


def idle_filter(history: MetricRows, config: Config) -> Iterator[str]:
    dropped = _series(history, "rollout/dropped_groups")
    if config.rollout.tie_key is None and len(dropped) >= WINDOW and max(dropped) <= 0:
        cause = "A reward with a length term or another fine grade never ties; name the part that should"
        if config.algorithm.learns_from_ties:
            cause = "This algorithm learns from tied groups too; to drop them all the same, name what must tie"
        yield (
            f"rollout.drop_tied_groups has dropped no group in {len(dropped)} steps. {cause}, such as acc, in "
            "rollout.tie_key"
        )


def truncated(history: MetricRows, config: Config) -> Iterator[str]:
    if share := _mostly(history, "rollout/truncated_fraction"):
        yield (
            f"{share:.0%} of the last {WINDOW} steps' responses were cut off. Try a higher rollout.max_new_tokens, "
            "rollout.stop_tokens, or rollout.truncated: penalize"
        )


def rejected(history: MetricRows, config: Config) -> Iterator[str]:
    if share := _mostly(history, "train/rejected_fraction", steps=1):
        correction = config.algorithm.correction
        gap = history[-1].get("rollout/logprob_gap") or math.nan
        yield (
            f"{share:.0%} of the tokens were rejected: the logprob gap is {gap:.3g}, with bounds "
            f"{correction.reject_low} to {correction.reject_high} and veto_below {correction.veto_below}. Widen "
            "algorithm.correction's reject_low and reject_high, or narrow the gap with train.logits_dtype: float32"
        )


CHECKS = [entropy_collapse, logprob_gap, gradient_spike, tied_groups, idle_filter, truncated, rejected]


def new_warnings(history: MetricRows, config: Config, fired: set[str]) -> dict[str, str]:
    checks = [check for check in CHECKS if check.__name__ not in fired]
    return {check.__name__: message for check in checks for message in check(history, config)}
