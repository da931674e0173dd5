"""Sets of token ids at each position, which the fused head scores or renormalises over.

Every logprob of a row is a logit less the row's log-sum-exp. So their gradient is one dense term, which the head has
anyway, and a few sparse ones. Sets therefore add no matrix product, and their values join the head's one collective.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.data.columns.ragged import ABSENT_LOGPROB
from megatron_rl.kernels.transfers import on_device

NO_LOGIT = -1e30  # the largest of no logits, and their log-sum-exp


class TokenSets:
    """For all rows of a call of the head."""

    def __init__(
        self, targets: Tensor, scored: list[Tensor], renormalised: int, kept: np.ndarray, kept_bounds: np.ndarray
    ) -> None:
        """Each of `scored` is [rows, any width], with -1 where there is no id.

        Row r keeps the distinct ids `kept[kept_bounds[r] : kept_bounds[r + 1]]`, or all tokens if there are none. The
        target and the first `renormalised` scored ids are renormalised over them, and must be among them.
        """
        self.scored = torch.cat([targets[:, None].int(), *(ids.int() for ids in scored)], 1)
        self.renormalised = 1 + renormalised
        self.kept = on_device(kept, targets.device)
        self.host_bounds = kept_bounds
        self.kept_bounds = on_device(kept_bounds, targets.device)

    def of_chunk(self, rows: slice, first_column: int, dtype: torch.dtype) -> "ChunkSets":
        start = int(self.host_bounds[rows.start])
        kept = self.kept[start : int(self.host_bounds[rows.stop])]
        bounds = self.kept_bounds[rows.start : rows.stop + 1] - start
        logits = kept.new_empty(len(kept), dtype=dtype)
        return ChunkSets(self.scored[rows] - first_column, kept - first_column, bounds, logits)

    def logprobs(self, rows: slice, whole: Tensor, kept_mass: Tensor) -> tuple[Tensor, Tensor]:
        """The target's logprobs and the scored ids', from those over the whole vocabulary and that of the kept set."""
        truncates = self.kept_bounds[rows.start : rows.stop + 1].diff() > 0
        renormalised = whole[:, : self.renormalised] - kept_mass.where(truncates, 0)[:, None]
        values = torch.cat([renormalised, whole[:, self.renormalised :]], 1)
        values = values.where(self.scored[rows] >= 0, ABSENT_LOGPROB)
        return values[:, 0], values[:, 1:]


@dataclass
class ChunkSets:
    """What the row kernels take. Ids count from this shard's first, so those of other shards are out of its range."""

    scored: Tensor  # [rows, 1 + K], with the target first
    kept: Tensor
    kept_bounds: Tensor
    kept_logits: Tensor  # `gather` fills it, since the gradient may overwrite the logits


class SetGradient(NamedTuple):
    sets: ChunkSets
    logprobs: Tensor  # of `sets.scored`, over the whole vocabulary
    by_logprobs: Tensor  # the loss's derivatives by those
    kept_mass: Tensor  # the logprob of each row's kept set
    by_kept_mass: Tensor
