"""An advantage function.  algorithm: {advantage: examples/ideas/median_baseline.py:advantages}"""

import numpy as np


def advantages(rewards: np.ndarray, step_rewards: np.ndarray, eps: float = 1e-6) -> np.ndarray:
    """The baseline is the group's median, and the scale is the whole step's spread."""
    return (rewards - np.median(rewards)) / (step_rewards.std() + eps)
