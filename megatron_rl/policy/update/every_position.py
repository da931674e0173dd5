"""A pass that trains the targets in `loss_mask`, and returns the scores of all.

Any other target costs the head one product in place of three, and only once where sequences share it.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms.objective import Objective
from megatron_rl.data.head_scores import Scores
from megatron_rl.data.microbatch import Microbatch
from megatron_rl.data.sequence import Sequence
from megatron_rl.kernels.transfers import on_device
from megatron_rl.policy.score_table import ScoreTable
from megatron_rl.policy.statistics import Statistics
from megatron_rl.policy.trainer import Trainer

if TYPE_CHECKING:
    from megatron_rl.policy.head import HeadInputs


def score_every_position(
    trainer: Trainer, share: list[Sequence], objective: Objective, trains: bool
) -> list[np.ndarray]:
    """Collective. A row has a target's logprob, and then those of the objective's sets."""
    assert not trainer.packer.may_keep_prefixes, "no head runs on a prefix that is kept for other microbatches"
    device = trainer.world.device
    width = 1 + sum(objective.widths.values())
    table = ScoreTable(trainer.groups, (width,))
    statistics = Statistics(trainer.world)

    def head(microbatch: Microbatch, inputs: "HeadInputs") -> Tensor:
        is_trained = (microbatch.column("loss_mask") != 0) & trains
        scores = torch.empty(len(is_trained), width, device=device)
        table.fill(microbatch, scores)
        if len(others := np.flatnonzero(~is_trained)):
            scores[on_device(others, device)] = _only_scored(trainer, microbatch, inputs, others, objective)
        if not trains:
            return scores.new_zeros(())
        trained = np.flatnonzero(is_trained)
        part = replace(microbatch, **{name: getattr(microbatch, name)[trained] for name in ("held", "targets", "rows")})
        loss, of_the_trained = trainer.head.loss_and_scores(part, inputs.only(trained), objective, statistics)
        if len(trained):
            scores[on_device(trained, device)] = _as_rows(of_the_trained)
        return loss

    if trains:
        microbatches = trainer.add_gradient(share, head)
    else:
        microbatches = trainer.packer.microbatches(share, passes=1)
        with torch.no_grad():
            trainer.model.run(microbatches, head, forward_only=True)
    return table.by_sequence(microbatches, share)


@torch.no_grad()
def _only_scored(
    trainer: Trainer, microbatch: Microbatch, inputs: "HeadInputs", places: np.ndarray, objective: Objective
) -> Tensor:
    device = trainer.world.device
    sets = {top: microbatch.ragged_column(top.tokens).padded(width, -1) for top, width in objective.widths.items()}
    questions = np.column_stack([microbatch.rows, microbatch.targets, *sets.values()])[places]
    _, firsts, answers = np.unique(questions, axis=0, return_index=True, return_inverse=True)
    distinct = places[firsts]
    scores = trainer.head.scores(
        inputs.only(distinct), {top: on_device(ids[distinct], device) for top, ids in sets.items()}
    )
    return _as_rows(scores)[on_device(answers.reshape(-1), device)]


def _as_rows(scores: Scores) -> Tensor:
    first = scores.logprobs[:, None]
    return first if scores.further is None else torch.cat([first, scores.further], 1)
