"""The scalar that is minimised over one microbatch, and the sums behind the logged statistics.

A token counts where `loss_mask` is not 0, and its other columns may hold anything elsewhere. Its loss is multiplied by
`weights`, which may have either sign, and by `scales`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.algorithms.loss_config import Loss
from megatron_rl.algorithms.losses import cispo, ratio
from megatron_rl.runtime.errors import InputError

SUMS = ("loss", "tokens", "entropy", "trained", "low", "high", "dual", "ratio", "ratio_squared", "compared", "gap")
MAXIMA = ("ratio_max", "negative_ratio_min")


type Columns = dict[str, Tensor]  # one value for each scored token of a microbatch


@dataclass(frozen=True)
class Objective:
    loss: Loss
    entropy_coef: float = 0.0
    max_weight: float | None = None
    has_sampler: bool = True  # without one there is no ratio or gap to report

    @property
    def differentiates_entropy(self) -> bool:
        return self.entropy_coef != 0 or "entropy" in self.loss.inputs

    @property
    def columns(self) -> set[str]:
        """The columns that it reads where the sequences have them."""
        logprobs = ("old_logprobs", "sampler_logprobs", "trainer_logprobs")
        return {"advantages", "loss_mask", "weights", "scales", *logprobs, *self.loss.inputs}

    def __call__(
        self,
        columns: Columns,
        rows: slice,
        logprobs: Tensor,
        entropy: Tensor,
        turn_log_ratio: Tensor,
        record: Callable[[str, Tensor], None] = lambda name, total: None,
    ) -> Tensor:
        """The summed loss of the tokens in `rows`. The three tensors hold only those tokens.

        `record` gets the sum of each of the loss's own metrics over the tokens that are trained.
        """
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
        for name in set(self.loss.inputs) - set(inputs):
            if name in columns:
                inputs[name] = columns[name][rows].where(active, 0)
            elif not self.loss.can_do_without(name):
                raise InputError(f"the loss takes {name}, which these sequences lack; supply it or use another loss")
        losses, metrics = self.loss(**inputs)
        for name, values in metrics.items():
            record(name, values.double().where(active, 0).sum())
        losses = weights.where(active, 0) * losses
        if self.entropy_coef:
            losses = losses - self.entropy_coef * entropy * (weights != 0)
        return (losses.where(active, 0) * columns["scales"][rows]).sum()

    def statistics(
        self,
        columns: Columns,
        loss: Tensor,
        logprobs: Tensor,
        entropy: Tensor,
        turn_log_ratio: Tensor,
        starting_logprobs: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Values for SUMS and MAXIMA. `starting_logprobs` are the trainer's before the step's first update."""
        active = columns["loss_mask"] != 0
        terms = dict.fromkeys(SUMS, entropy[:0])
        terms |= {"loss": loss, "tokens": torch.ones_like(active), "entropy": entropy, "trained": active}
        if not self.has_sampler:
            return _sums(terms), entropy.new_zeros(len(MAXIMA))
        settings = {name: value for name, value in self.loss.settings.items() if value is not None}
        advantages = columns["advantages"]
        log_ratio = logprobs - columns.get("old_logprobs", logprobs)
        r = ratio(turn_log_ratio if "turn_log_ratio" in self.loss.inputs else log_ratio).double().where(active, 1)
        either_sign = self.loss.function is cispo
        terms |= {
            "low": (r < settings.get("clip_low_threshold", 0)) & ((advantages < 0) | either_sign),
            "high": (r > settings.get("clip_high_threshold", torch.inf)) & ((advantages > 0) | either_sign),
            "dual": (r > settings.get("clip_ratio_c", torch.inf)) & (advantages < 0),
            "ratio": r - 1,
            "ratio_squared": (r - 1) ** 2,
        }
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
        if total["compared"]:
            metrics["rollout/logprob_gap"] = total["gap"] / total["compared"]
        return metrics


def _sums(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack([terms[name].sum(dtype=torch.float64) for name in SUMS])
