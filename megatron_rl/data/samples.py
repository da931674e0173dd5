"""The samples that `Policy` takes, and how they become sequences."""

import dataclasses
from collections import abc
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from megatron_rl.data.sequence import Sequence
from megatron_rl.data.values import token_ids
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.errors import InputError, excerpt

_COLUMNS = {"advantage": "advantages", "weight": "weights", "old_logprobs": "old_logprobs"}  # by a sample's field
_FOR_A_LOSS = ("ref_logprobs", "sampler_logprobs")  # a user's own class of samples need not have these


@dataclass(frozen=True)
class Sample:
    """Only the response is trained. `advantage` and `weight` are one number, or one for each response token."""

    prompt: abc.Sequence[int]
    response: abc.Sequence[int]
    advantage: float | abc.Sequence[float] = 0.0
    old_logprobs: abc.Sequence[float] | None = None  # by default the policy's own, so that every ratio is 1
    weight: float | abc.Sequence[float] = 1.0
    ref_logprobs: abc.Sequence[float] | None = None  # these two are for a loss that takes them
    sampler_logprobs: abc.Sequence[float] | None = None


def as_sequences(batch: abc.Iterable[Sample], model: Architecture) -> list[Sequence]:
    """Each sequence's `trajectory` is its sample's index, and samples with the same prompt form a group."""
    if isinstance(batch, Sample):
        raise InputError("a batch is a list of samples; put this one into a list")
    group_of_prompt: dict[bytes, int] = {}
    sequences = []
    for index, sample in enumerate(batch):
        sequence = _as_sequence(sample, f"batch[{index}]", model)
        prompt = sequence.tokens[~sequence.mask].tobytes()
        sequence.trajectory = index
        sequence.group = group_of_prompt.setdefault(prompt, len(group_of_prompt))
        sequences.append(sequence)
    return sequences


def _as_sequence(sample: Sample, where: str, model: Architecture) -> Sequence:
    if not all(hasattr(sample, field.name) for field in dataclasses.fields(Sample) if field.name not in _FOR_A_LOSS):
        raise InputError(f"{where} must be a Sample, not {excerpt(sample)}")
    prompt = token_ids(sample.prompt, f"{where}.prompt", model.vocab_size)
    response = token_ids(sample.response, f"{where}.response", model.vocab_size)
    sequence = Sequence.of_one_turn(prompt, response)
    if len(sequence.inputs) > model.max_positions:
        raise InputError(f"{where} has {len(sequence.tokens)} tokens, over the model's {model.max_positions} positions")

    sequence.set_by_turn("advantages", [0.0])
    sequence.set_by_turn("weights", [1.0])
    for field, column in (_COLUMNS | {name: name for name in _FOR_A_LOSS}).items():
        if getattr(sample, field, None) is not None:
            values = _floats(getattr(sample, field), f"{where}.{field}")
            if values.shape not in ((), response.shape):
                raise InputError(f"{where}.{field} needs {len(response)} values, one a response token")
            sequence[column] = np.broadcast_to(values, response.shape)
    if not np.all(sequence["weights"] >= 0):
        raise InputError(f"{where}.weight must be 0 or more; put the sign in the advantage")
    sequence["loss_mask"] = sequence["weights"] > 0
    if "old_logprobs" in sequence and not np.isfinite(sequence["old_logprobs"][sequence["loss_mask"]]).all():
        raise InputError(f"{where}.old_logprobs must be finite wherever the weight is above 0")
    return sequence


def _floats(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values.detach().float().cpu() if isinstance(values, Tensor) else values, dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, not {excerpt(values)}") from None
