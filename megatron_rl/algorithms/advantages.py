"""From the rewards of one group to an advantage for each turn."""

import numpy as np


def group_advantages(estimator: str, rewards: list[list[float]], gamma: float = 1.0) -> list[list[float]]:
    """`rewards[i][t]` belongs to turn t of trajectory i, and the result has the same shape."""
    if estimator == "trloo":
        return _turn_level_leave_one_out(rewards, gamma)
    totals = np.array([sum(row) for row in rewards], dtype=np.float64)
    advantages = _centred(totals)
    if len(totals) > 1 and estimator == "grpo":
        advantages /= totals.std(ddof=1) + 1e-6
    if len(totals) > 1 and estimator == "rloo":
        advantages *= len(totals) / (len(totals) - 1)
    return [[advantage] * len(row) for advantage, row in zip(advantages.tolist(), rewards)]


def _centred(values: np.ndarray) -> np.ndarray:
    # Shifting first makes a tie exactly zero, so that its turns can be skipped.
    shifted = values - values[0]
    return shifted - shifted.mean()


def _turn_level_leave_one_out(rewards: list[list[float]], gamma: float) -> list[list[float]]:
    returns = [[float(reward) for reward in row] for row in rewards]
    for row in returns:
        for turn in reversed(range(len(row) - 1)):
            row[turn] += gamma * row[turn + 1]
    for turn in range(max(map(len, returns))):
        reached = [row for row in returns if turn < len(row)]
        if len(reached) > 1:
            advantages = _centred(np.array([row[turn] for row in reached])) * len(reached) / (len(reached) - 1)
            for row, advantage in zip(reached, advantages.tolist()):
                row[turn] = advantage
    return returns
