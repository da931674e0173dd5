"""Tinker's losses in our terms: the inputs and settings of each, with Tinker's defaults."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms import losses
from megatron_rl.algorithms.loss_config import Loss, bind_loss
from megatron_rl.algorithms.objective import Objective
from megatron_rl.data.columns.ragged import ABSENT_LOGPROB, join_rows
from megatron_rl.data.columns.token_sets import SAMPLER_TOP, TopTokens
from megatron_rl.data.head_scores import Scores
from megatron_rl.data.sequence import Sequence
from megatron_rl.runtime.errors import InputError, excerpt, suggestion

TARGET_SET = TopTokens("target_set", "target_set_weights", "logprobs_at_target_set")  # several targets at a position
SEQUENCE_RATIO = "sequence_log_ratio"
RATIO_MASK = "sequence_ratio_mask"
_OF_A_POLICY_GRADIENT = ("target_tokens", "logprobs", "advantages")
_CLIPPING = ("clip_low_threshold", "clip_high_threshold")


class TinkerLoss(NamedTuple):
    inputs: tuple[str, ...]
    defaults: dict[str, float | None]  # None for a key that is required


LOSSES = {
    "cross_entropy": TinkerLoss(("target_tokens", "weights"), {}),
    "importance_sampling": TinkerLoss(_OF_A_POLICY_GRADIENT, {}),
    "ppo": TinkerLoss(_OF_A_POLICY_GRADIENT, dict(zip(_CLIPPING, (0.8, 1.2)))),
    "cispo": TinkerLoss(_OF_A_POLICY_GRADIENT, dict(zip(_CLIPPING, (0.0, 4.0)))),
    "dro": TinkerLoss(_OF_A_POLICY_GRADIENT, {"beta": None}),
    "gspo": TinkerLoss((*_OF_A_POLICY_GRADIENT, RATIO_MASK), dict(zip(_CLIPPING, (0.9997, 1.0004)))),
    "stable_reinforce": TinkerLoss(_OF_A_POLICY_GRADIENT, {"kl_coeff": 0.0}),
}


def several_targets(logprobs_at_target_set: Tensor, target_set_weights: Tensor) -> Tensor:
    return -(target_set_weights * logprobs_at_target_set).sum(1)


def dro(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, beta: float) -> Tensor:
    return -advantages * logprobs + beta / 2 * (logprobs - old_logprobs) ** 2


def gspo(logprobs: Tensor, sequence_log_ratio: Tensor, advantages: Tensor, **clipping: float) -> Tensor:
    return losses.gspo(logprobs, sequence_log_ratio, advantages, **clipping)


def checked_settings(name: str, given: Mapping[str, float | str]) -> dict[str, float]:
    if name not in LOSSES:
        raise InputError(f"the loss {excerpt(name)} is not served{suggestion(name, LOSSES)}; use {', '.join(LOSSES)}")
    defaults = LOSSES[name].defaults
    settings = {}
    for key, value in (defaults | dict(given)).items():
        if key not in defaults:
            raise InputError(f"{name} does not take {excerpt(key)} (allowed: {', '.join(defaults) or 'no keys'})")
        if value is None:
            raise InputError(f"{name} needs {key} in loss_fn_config, since Tinker's default is not published")
        if isinstance(value, str) or not 0 <= value < math.inf:
            raise InputError(f"loss_fn_config.{key} must be a finite number of at least 0, not {excerpt(value)}")
        settings[key] = value
    if settings.pop("kl_coeff", 0):
        raise InputError("stable_reinforce is served as score centering, which has no kl_coeff; remove it")
    return settings


def objective_of(name: str, settings: dict[str, float], most_targets: int | None, vocab_size: int) -> Objective:
    """`most_targets` is None unless some position has a list of targets."""
    if most_targets:
        loss = Loss(several_targets, (TARGET_SET.scored, TARGET_SET.logprobs), {})
        return Objective(loss, has_sampler=False, widths={TARGET_SET: most_targets})
    if name == "stable_reinforce":
        widths = {SAMPLER_TOP: min(losses.SAMPLER_TOP_TOKENS, vocab_size)}
        return Objective(bind_loss("score_centering", {}), has_sampler=False, widths=widths)
    if name == "dro":
        return Objective(Loss(dro, ("logprobs", "old_logprobs", "advantages"), settings), has_sampler=False)
    loss = bind_loss(name, settings)  # which checks the thresholds' ranges
    if name == "gspo":
        loss = Loss(gspo, ("logprobs", SEQUENCE_RATIO, "advantages"), settings)
    return Objective(loss, has_sampler=False)


def add_sequence_ratios(sequences: list[Sequence], scores: list[np.ndarray]) -> None:
    """The mean log ratio over the positions that the client has marked."""
    for sequence, rows in zip(sequences, scores):
        counts = sequence[RATIO_MASK] != 0
        log_ratios = rows[counts, 0] - sequence["old_logprobs"][counts]
        sequence.set_by_turn(SEQUENCE_RATIO, [log_ratios.mean() if counts.any() else 0.0])


def summed_loss(objective: Objective, sequences: list[Sequence], scores: list[np.ndarray]) -> float:
    """From the scores of a pass, so that one without a gradient has it too."""
    if SEQUENCE_RATIO in objective.loss.inputs:
        add_sequence_ratios(sequences, scores)
    names = [name for name in objective.columns if name in sequences[0]]
    columns = {name: np.concatenate([sequence[name] for sequence in sequences]) for name in names}
    for top, width in objective.widths.items():
        for name, fill in ((top.tokens, -1), (top.logprobs, ABSENT_LOGPROB)):
            columns[name] = join_rows(sequence.rows(name) for sequence in sequences).padded(width, fill)
    rows = torch.from_numpy(np.concatenate(scores))
    zeros = torch.zeros(len(rows))
    tensors = {name: torch.from_numpy(values) for name, values in columns.items()}
    return float(objective(tensors, slice(None), Scores(rows[:, 0], zeros, rows[:, 1:]), zeros))
