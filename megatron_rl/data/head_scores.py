"""What the head computes for a chunk of trained tokens, and an objective turns into a loss."""

from typing import NamedTuple

from torch import Tensor


class Scores(NamedTuple):
    logprobs: Tensor  # of the tokens themselves
    entropy: Tensor  # over the whole vocabulary
    further: Tensor | None = None  # [tokens, K]: the logprobs of further ids at the same positions
