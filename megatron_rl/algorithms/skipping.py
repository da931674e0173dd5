"""Leaves out the turns that cannot add to the gradient, such as those of a group whose rewards all tie."""

from enum import IntEnum

import numpy as np

from megatron_rl.algorithms.objective import Objective
from megatron_rl.data.sequence import Sequence

TURNS_ALWAYS_SCORED = 2


class Needs(IntEnum):
    """Which turns a stage of the update has to see. Each value includes those before it."""

    TRAINED_TURNS = 1  # only those that have a gradient when the update begins
    WHOLE_TRAJECTORIES = 2  # also the other turns of their trajectories
    EVERYTHING = 3  # for a stage that averages over the step, or that can give a tied group a gradient


def mark_always_scored(sequences: list[Sequence], objective: Objective) -> None:
    """Sets `always_scored` on a few turns, so that a step in which all groups tie still has metrics."""
    for sequence in sequences:
        sequence.set_by_turn("always_scored", np.zeros(len(sequence.turn_lengths)))
    candidates = [
        (sequence, turn, has_gradient)
        for sequence in sequences
        if sequence.minibatch == 0
        for turn, has_gradient in enumerate(_has_gradient(sequence, objective))
    ]
    trained_anyway = [candidate for candidate in candidates if candidate[2]]
    for sequence, turn, _ in (trained_anyway or candidates)[:TURNS_ALWAYS_SCORED]:
        sequence.turn_columns["always_scored"][turn] = 1


def without_idle_turns(sequences: list[Sequence], objective: Objective, needs: Needs) -> list[Sequence]:
    """Call `mark_always_scored` first."""
    if needs == Needs.EVERYTHING:
        return sequences
    wanted = [_has_gradient(sequence, objective) | sequence.nonzero_turns("always_scored") for sequence in sequences]
    if needs == Needs.WHOLE_TRAJECTORIES:
        trained = {sequence.trajectory for sequence, turns in zip(sequences, wanted) if turns.any()}
        return [sequence for sequence in sequences if sequence.trajectory in trained]
    return [sequence.only(turns) for sequence, turns in zip(sequences, wanted) if turns.any()]


def _has_gradient(sequence: Sequence, objective: Objective) -> np.ndarray:
    """Says for each turn whether it can add to the gradient."""
    trained = sequence.nonzero_turns("loss_mask")
    if objective.vanishes_without_advantage:
        return trained & sequence.nonzero_turns("advantages")
    return trained
