"""Generalised advantages from a critic's values, and the critic's loss."""

import numpy as np
import torch
from torch import Tensor


def generalised_advantages(values: np.ndarray, rewards: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """For the response tokens of one trajectory, over all its turns. The value after the last is 0."""
    from scipy.signal import lfilter  # which is slow to import

    values = values.astype(np.float64)
    errors = rewards + gamma * np.append(values[1:], 0) - values
    return lfilter([1], [1, -gamma * lam], errors[::-1])[::-1]  # each is its error plus γλ times the next


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
