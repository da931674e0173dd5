"""ScaleRL's advantage function.  algorithm: {advantage: examples/ideas/batch_normalised.py:advantages}"""

import numpy as np


def advantages(rewards: np.ndarray, step_groups: list[np.ndarray], eps: float = 1e-6) -> np.ndarray:
    """The baseline is the group's mean, and the scale is the spread of all the step's advantages."""
    centred = np.concatenate([group - group.mean() for group in step_groups])
    return (rewards - rewards.mean()) / (centred.std() + eps)
