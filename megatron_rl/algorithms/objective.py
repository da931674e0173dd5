"""The scalar that is minimised over one microbatch, and the sums behind the logged statistics.

A token counts where `loss_mask` is not 0, and its other columns may hold anything elsewhere. Its loss is multiplied by
`weights`, which may have either sign, and by `scales`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_rl.algorithms.loss_config import Loss
from megatron_rl.algorithms.losses import cispo, dppo, moved_too_far, ratio, score_centering, teacher_divergence
from megatron_rl.data.columns.token_sets import TEACHER_TOP, TOPS, TopTokens
from megatron_rl.data.head_scores import Scores
from megatron_rl.runtime.errors import InputError

SUMS = (
    *("loss", "tokens", "entropy", "trained", "low", "high", "dual"),
    *("ratio", "ratio_squared", "compared", "gap", "teacher"),
)
MAXIMA = ("ratio_max", "negative_ratio_min")


type Columns = dict[str, Tensor]  # one value, or for top tokens one row, for each scored token of a microbatch


@dataclass(frozen=True)
class Objective:
    loss: Loss
    entropy_coef: float = 0.0
    max_weight: float | None = None
    has_sampler: bool = True  # without one there is no ratio or gap to report
    widths: dict[TopTokens, int] = field(default_factory=dict)  # of the sets that the head scores, in their order
    teacher_coef: float = 0.0  # of the divergence on the teacher's top tokens

    @property
    def vanishes_without_advantage(self) -> bool:
        return self.loss.vanishes_without_advantage and not self.entropy_coef and not self.teacher_coef

    @property
    def differentiates_entropy(self) -> bool:
        return self.entropy_coef != 0 or "entropy" in self.loss.inputs

    @property
    def columns(self) -> set[str]:
        """The columns of one value a token that it reads where the sequences have them."""
        logprobs = ("old_logprobs", "sampler_logprobs", "trainer_logprobs")
        sets = (*TOPS, *self.widths)
        return {"advantages", "loss_mask", "weights", "scales", *logprobs, *self.loss.inputs}.difference(*sets)

    def __call__(
        self,
        columns: Columns,
        rows: slice,
        scores: Scores,
        turn_log_ratio: Tensor,
        record: Callable[[str, Tensor], None] = lambda name, total: None,
    ) -> Tensor:
        """The summed loss of the tokens in `rows`. The next two arguments hold only those tokens.

        `record` gets the sum of each of the loss's own metrics over the tokens that are trained.
        """
        logprobs = scores.logprobs
        entropy = scores.entropy
        weights = columns["weights"][rows]
        active = columns["loss_mask"][rows] != 0
        # Masked values are replaced before use: NaN times zero would still reach the gradient.
        old = logprobs.detach()  # without the column, this pass runs on the weights from before the update
        if "old_logprobs" in columns:
            old = torch.where(active, columns["old_logprobs"][rows], old)
        if self.max_weight is not None and "sampler_logprobs" in columns:
            weights = weights * (old - columns["sampler_logprobs"][rows]).exp().clamp(max=self.max_weight)
        inputs = {
            "logprobs": logprobs.where(active, logprobs.detach()),
            "old_logprobs": old,
            "entropy": entropy.where(active, entropy.detach()),
            "turn_log_ratio": turn_log_ratio.where(active, 0),
        }
        for top, scored in self._by_set(scores).items():
            inputs[top.scored] = scored.where(active[:, None], scored.detach())
            inputs[top.tokens] = columns[top.tokens][rows].long()
            inputs[top.logprobs] = columns[top.logprobs][rows].clone()  # a loss may change its inputs in place
        for name in set(self.loss.inputs) - set(inputs):
            if name in columns:
                inputs[name] = columns[name][rows].where(active, 0)
            elif not self.loss.can_do_without(name):
                raise InputError(f"the loss takes {name}, which these sequences lack; supply it or use another loss")
        losses, metrics = self.loss(**inputs)
        for name, values in metrics.items():
            record(name, values.double().where(active, 0).sum())
        if self.teacher_coef:
            divergence = teacher_divergence(inputs[TEACHER_TOP.scored], inputs[TEACHER_TOP.logprobs])
            losses = losses + self.teacher_coef * divergence
        losses = weights.where(active, 0) * losses
        if self.entropy_coef:
            losses = losses - self.entropy_coef * entropy * (weights != 0)
        return (losses.where(active, 0) * columns["scales"][rows]).sum()

    def statistics(
        self,
        columns: Columns,
        loss: Tensor,
        scores: Scores,
        turn_log_ratio: Tensor,
        starting_logprobs: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Values for SUMS and MAXIMA. `starting_logprobs` are the trainer's before the step's first update."""
        entropy = scores.entropy
        active = columns["loss_mask"] != 0
        terms = dict.fromkeys(SUMS, entropy[:0])
        terms |= {"loss": loss, "tokens": torch.ones_like(active), "entropy": entropy, "trained": active}
        if not self.has_sampler:
            return _sums(terms), entropy.new_zeros(len(MAXIMA))
        r = self._ratios(columns, scores.logprobs, turn_log_ratio).double().where(active, 1)
        terms |= self._clipped(columns, scores.logprobs, r)
        terms |= {"ratio": r - 1, "ratio_squared": (r - 1) ** 2}
        if self.teacher_coef:
            terms["teacher"] = teacher_divergence(self._by_set(scores)[TEACHER_TOP], columns[TEACHER_TOP.logprobs])
        if starting_logprobs is not None and "sampler_logprobs" in columns:
            terms |= {"compared": terms["tokens"], "gap": (starting_logprobs - columns["sampler_logprobs"]).abs()}
        return _sums(terms), torch.stack([r, -r]).where(active, -torch.inf).amax(1)

    def summarise(self, sums: Tensor, maxima: Tensor, of_the_loss: dict[str, float]) -> dict[str, float]:
        """Metrics from SUMS and MAXIMA that were reduced over microbatches and ranks."""
        total = dict(zip(SUMS, sums.tolist()))
        trained = max(total["trained"], 1)
        metrics = {
            "train/loss": total["loss"],
            "train/entropy": total["entropy"] / max(total["tokens"], 1),
            "train/scored_tokens": total["tokens"],
        }
        if self.has_sampler:
            highest, negative_lowest = maxima.tolist() if total["trained"] else (1.0, -1.0)
            shift = total["ratio"] / trained
            metrics |= {
                "train/clip_fraction": (total["low"] + total["high"] + total["dual"]) / trained,
                **{f"train/clip_fraction_{side}": total[side] / trained for side in ("low", "high", "dual")},
                "train/ratio_mean": 1 + shift,
                "train/ratio_std": max(total["ratio_squared"] / trained - shift**2, 0) ** 0.5,
                "train/ratio_min": -negative_lowest,
                "train/ratio_max": highest,
            }
        metrics |= {f"loss/{name}": value / trained for name, value in sorted(of_the_loss.items())}
        if self.teacher_coef:
            metrics["train/teacher_kl"] = total["teacher"] / max(total["tokens"], 1)
        if total["compared"]:
            metrics["rollout/logprob_gap"] = total["gap"] / total["compared"]
        return metrics

    def _by_set(self, scores: Scores) -> dict[TopTokens, Tensor]:
        if scores.further is None or not self.widths:
            return {}
        return dict(zip(self.widths, scores.further.split(list(self.widths.values()), 1)))

    def _ratios(self, columns: Columns, logprobs: Tensor, turn_log_ratio: Tensor) -> Tensor:
        """Those that the loss itself looks at."""
        if "turn_log_ratio" in self.loss.inputs:
            return ratio(turn_log_ratio)
        divisor = "sampler_logprobs" if self.loss.function in (dppo, score_centering) else "old_logprobs"
        return ratio(logprobs - columns.get(divisor, logprobs))

    def _clipped(self, columns: Columns, logprobs: Tensor, r: Tensor) -> dict[str, Tensor]:
        """Where the loss cuts a token off, by the side. Masked tokens have a ratio of 1."""
        settings = {name: value for name, value in self.loss.settings.items() if value is not None}
        advantages = columns["advantages"]
        if self.loss.function is dppo:
            low, high = moved_too_far(logprobs, columns["sampler_logprobs"], advantages, **settings)
            return {"low": low & (r != 1), "high": high & (r != 1)}
        either_sign = self.loss.function in (cispo, score_centering)
        return {
            "low": (r < settings.get("clip_low_threshold", 0)) & ((advantages < 0) | either_sign),
            "high": (r > settings.get("clip_high_threshold", torch.inf)) & ((advantages > 0) | either_sign),
            "dual": (r > settings.get("clip_ratio_c", torch.inf)) & (advantages < 0),
        }


def _sums(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack([terms[name].sum(dtype=torch.float64) for name in SUMS])
