"""The samples that `Policy` takes, and how they become sequences."""

from collections import abc
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from megatron_rl.data.columns.token_sets import SET_COLUMNS, read_token_sets, require_one_sampler, with_kept_everywhere
from megatron_rl.data.sequence import Sequence
from megatron_rl.data.values import LOGPROB_ROUNDING, token_ids
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.errors import InputError, excerpt

_COLUMNS = {"advantage": "advantages", "weight": "weights", "old_logprobs": "old_logprobs"}  # by a sample's field
FOR_A_LOSS = ("ref_logprobs", "sampler_logprobs", "teacher_logprobs")
_REQUIRED = ("prompt", "response", *_COLUMNS)  # a user's own class of samples need not have the other fields

type Rows[T] = abc.Sequence[abc.Sequence[T]]  # one list for each response token


@dataclass(frozen=True)
class Sample:
    """Only the response is trained. `advantage` and `weight` are one number, or one for each response token."""

    prompt: abc.Sequence[int]
    response: abc.Sequence[int]
    advantage: float | abc.Sequence[float] = 0.0
    old_logprobs: abc.Sequence[float] | None = None  # by default the policy's own, so that every ratio is 1
    weight: float | abc.Sequence[float] = 1.0
    ref_logprobs: abc.Sequence[float] | None = None  # these three are for a loss that takes them
    sampler_logprobs: abc.Sequence[float] | None = None
    teacher_logprobs: abc.Sequence[float] | None = None
    kept_tokens: Rows[int] | None = None  # that top-p and top-k kept; the policy's logprobs are renormalised over them
    sampler_top_tokens: Rows[int] | None = None  # these four are for a loss that takes them
    sampler_top_logprobs: Rows[float] | None = None
    teacher_top_tokens: Rows[int] | None = None
    teacher_top_logprobs: Rows[float] | None = None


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
    with_kept_everywhere([each.token_columns for each in sequences], [each.target_count for each in sequences])
    return sequences


def _as_sequence(sample: Sample, where: str, model: Architecture) -> Sequence:
    if not all(hasattr(sample, field) for field in _REQUIRED):
        raise InputError(f"{where} must be a Sample, not {excerpt(sample)}")
    prompt = token_ids(sample.prompt, f"{where}.prompt", model.vocab_size)
    response = token_ids(sample.response, f"{where}.response", model.vocab_size)
    sequence = Sequence.of_one_turn(prompt, response)
    if len(sequence.inputs) > model.max_positions:
        raise InputError(f"{where} has {len(sequence.tokens)} tokens, over the model's {model.max_positions} positions")

    sequence.set_by_turn("advantages", [0.0])
    sequence.set_by_turn("weights", [1.0])
    for field, column in (_COLUMNS | {name: name for name in FOR_A_LOSS}).items():
        if getattr(sample, field, None) is not None:
            values = _floats(getattr(sample, field), f"{where}.{field}")
            if values.shape not in ((), response.shape):
                raise InputError(f"{where}.{field} needs {len(response)} values, one a response token")
            sequence[column] = np.broadcast_to(values, response.shape)
    for name in FOR_A_LOSS:
        if name in sequence and (sequence[name][sequence["weights"] > 0] > LOGPROB_ROUNDING).any():
            raise InputError(f"{where}.{name} holds a positive number; give each probability's log")
    places = {name: f"{where}.{name}" for name in (*SET_COLUMNS, *FOR_A_LOSS)}
    sets = {name: _plain(rows) for name in SET_COLUMNS if (rows := getattr(sample, name, None)) is not None}
    sequence.token_columns |= read_token_sets(sets, places, response, model.vocab_size)
    require_one_sampler(sequence.token_columns, places, response)
    if not np.all(sequence["weights"] >= 0):
        raise InputError(f"{where}.weight must be 0 or more; put the sign in the advantage")
    sequence["loss_mask"] = sequence["weights"] > 0
    if "old_logprobs" in sequence and not np.isfinite(sequence["old_logprobs"][sequence["loss_mask"]]).all():
        raise InputError(f"{where}.old_logprobs must be finite wherever the weight is above 0")
    return sequence


def _plain(rows: Any) -> Any:
    """Tensors and arrays, and lists of them, as nested lists."""
    if isinstance(rows, Tensor | np.ndarray):
        return rows.tolist()
    if isinstance(rows, list | tuple):
        return [row.tolist() if isinstance(row, Tensor | np.ndarray) else row for row in rows]
    return rows


def _floats(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values.detach().float().cpu() if isinstance(values, Tensor) else values, dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, not {excerpt(values)}") from None
