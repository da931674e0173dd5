"""Checks of the numbers and token ids that come from users, files and servers."""

from typing import Any

import numpy as np

from megatron_rl.runtime.errors import InputError, excerpt

LOGPROB_ROUNDING = 1e-3  # by which the logprob of a certain token may exceed 0


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38  # which NaN is not


def token_ids(values: Any, name: str, vocab_size: int) -> np.ndarray:
    ids = as_vector(values, "iu")
    if ids is None or not len(ids):
        raise InputError(f"{name} must be a list of one or more token ids, not {excerpt(values)}")
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise InputError(
            f"{name} holds token id {outside[0]}, outside the model's vocabulary of {vocab_size}; "
            "use ids from this model's tokenizer"
        )
    return ids.astype(np.int32)


def as_vector(values: Any, kinds: str) -> np.ndarray | None:
    """Gives None unless the values are one flat list of the given numpy kinds, such as "iu" for whole numbers."""
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    return array if array.ndim == 1 and array.dtype.kind in kinds else None
