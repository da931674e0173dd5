"""Between the protobuf of a training call and our sequences. Position i of the input predicts target i."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from tinker.proto import tinker_public_pb2 as proto

from megatron_rl.algorithms.objective import Objective
from megatron_rl.data.columns.ragged import Ragged
from megatron_rl.data.sequence import Sequence
from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.tinker import losses
from megatron_rl.tinker.losses import RATIO_MASK, TARGET_SET
from megatron_rl.tinker.records import Records

MOST_TARGETS = 1024  # at a position
MOST_VALUES = 2**27  # of one input in a call, once sparse ones are filled up
_DTYPES = {proto.DTYPE_FLOAT32: np.float32, proto.DTYPE_INT64: np.int64, proto.DTYPE_INT32: np.int32}


@dataclass
class Limits:
    vocab_size: int
    context_tokens: int


@dataclass
class Batch:
    sequences: list[Sequence]
    objective: Objective
    target_shapes: list[tuple[int, ...]]  # of one position in each datum: empty, or the length of its lists


def read_batch(request: Any, limits: Limits, records: Records) -> Batch:
    if request.head_losses or any(datum.head_loss_fn_inputs for datum in request.data):
        raise InputError("head_losses are not served, since the model has only its vocabulary's head")
    if not request.data:
        raise InputError("data is empty")
    name = request.loss_fn
    given = {
        key: each.text if each.HasField("text") else each.number for key, each in request.loss_fn_config_v2.items()
    }
    settings = losses.checked_settings(name, given or request.loss_fn_config)
    shapes = [tuple(getattr(datum.loss_fn_inputs.get("target_tokens"), "shape", ())[1:]) for datum in request.data]
    most_targets = max((math.prod(shape) for shape in shapes if shape), default=None)
    if most_targets is not None:
        _require_room_for_lists(request, most_targets)
    objective = losses.objective_of(name, settings, most_targets, limits.vocab_size)
    sequences = []
    groups: dict[bytes, int] = {}
    for index, datum in enumerate(request.data):
        try:
            sequence = _sequence(datum, name, most_targets, limits, records)
        except InputError as error:
            raise InputError(f"data[{index}]: {error}") from None
        sequence.trajectory = index
        sequence.group = groups.setdefault(sequence.tokens[: sequence.prompt_length].tobytes(), len(groups))
        sequences.append(sequence)
    return Batch(sequences, objective, shapes)


def encoded_output(batch: Batch, scores: list[np.ndarray]) -> bytes:
    output = proto.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord")
    output.metrics["loss:sum"] = losses.summed_loss(batch.objective, batch.sequences, scores)
    for shape, alike in groupby(zip(batch.target_shapes, scores), lambda pair: pair[0]):
        parts = [(rows[:, 1 : 1 + shape[0]] if shape else rows[:, 0]).tobytes() for _, rows in alike]
        offsets = np.cumsum([0, *map(len, parts)], dtype=np.int64)  # in bytes
        logprobs = proto.BatchedTensor(
            data=b"".join(parts), offsets=offsets.tobytes(), dtype=proto.DTYPE_FLOAT32, trailing_shape=shape
        )
        output.loss_fn_outputs.add(num_datums=len(parts), fields={"logprobs": logprobs})
    return output.SerializeToString()


def checked_ids(ids: np.ndarray, name: str, vocab_size: int) -> np.ndarray:
    if ids.dtype.kind != "i":
        raise InputError(f"{name} must hold whole numbers")
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise InputError(f"{name} holds token id {outside[0]}, outside the model's vocabulary of {vocab_size}")
    return ids.astype(np.int32)


def _require_room_for_lists(request: Any, most_targets: int) -> None:
    if request.loss_fn != "cross_entropy":
        raise InputError(f"{request.loss_fn} takes one target at a position; only cross_entropy takes several")
    positions = sum(len(chunk.encoded_text.tokens) // 4 for datum in request.data for chunk in datum.model_input)
    if not 1 <= most_targets <= MOST_TARGETS or positions * most_targets > MOST_VALUES:
        raise InputError(f"a position may have 1 to {MOST_TARGETS:,} targets, and a call {MOST_VALUES:,} in all")


def _sequence(datum: Any, loss: str, most_targets: int | None, limits: Limits, records: Records) -> Sequence:
    tokens = _tokens(datum, limits)
    names = losses.LOSSES[loss].inputs
    for name in sorted(set(datum.loss_fn_inputs) ^ set(names)):
        problem = "needs" if name in names else "does not take"
        raise InputError(f"{loss} {problem} {excerpt(name)} in loss_fn_inputs, which must be {', '.join(names)}")
    shape = (len(tokens), *datum.loss_fn_inputs["target_tokens"].shape[1:2])
    inputs = {name: _array(datum.loss_fn_inputs[name], name, shape) for name in names}
    targets = checked_ids(inputs.pop("target_tokens"), "target_tokens", limits.vocab_size)
    inputs = {name: values.astype(np.float32) for name, values in inputs.items()}
    for name in inputs.keys() - {"logprobs"}:
        if not np.isfinite(inputs[name]).all():
            raise InputError(f"{name} holds NaN or infinity")

    # A sequence's last token is only ever predicted, and here the labels take its place.
    sequence = Sequence.of_one_turn(tokens[:1], np.append(tokens[1:], np.int32(0)))
    sequence.labels = targets.reshape(len(tokens), -1)[:, 0]
    sequence.set_by_turn("scales", [1.0])
    sequence.set_by_turn("weights", [1.0])
    if loss == "cross_entropy":
        _add_weights(sequence, targets, inputs["weights"], most_targets)
    else:
        _add_advantages(sequence, inputs, loss)
    if loss == "stable_reinforce":
        records.add_columns(sequence, datum.loss_fn_input_spans)
    trained = np.flatnonzero(sequence["loss_mask"])
    sequence.prompt_length = int(trained[0]) + 1 if len(trained) else len(tokens)
    return sequence


def _tokens(datum: Any, limits: Limits) -> np.ndarray:
    if not all(chunk.HasField("encoded_text") for chunk in datum.model_input):
        raise InputError("model_input has an image or sound, and only text is served")
    tokens = _from_bytes(b"".join(chunk.encoded_text.tokens for chunk in datum.model_input), np.int32, "model_input")
    if not 1 <= len(tokens) <= limits.context_tokens:
        raise InputError(f"model_input has {len(tokens):,} tokens, and must have 1 to {limits.context_tokens:,}")
    return checked_ids(tokens, "model_input", limits.vocab_size)


def _add_weights(sequence: Sequence, targets: np.ndarray, weights: np.ndarray, most_targets: int | None) -> None:
    if most_targets is None:
        sequence["weights"] = weights
        sequence["loss_mask"] = weights != 0
        return
    for name, values, fill in ((TARGET_SET.tokens, targets, -1), (TARGET_SET.logprobs, weights, 0)):
        rows = Ragged.of_matrix(values.reshape(len(values), -1))
        sequence[name] = Ragged.of_matrix(rows.padded(most_targets, fill))
    sequence["loss_mask"] = np.count_nonzero(weights.reshape(len(weights), -1), axis=1) > 0


def _add_advantages(sequence: Sequence, inputs: dict[str, np.ndarray], loss: str) -> None:
    is_trained = (inputs["advantages"] != 0) | (loss == "dro")  # whose penalty falls on every position
    is_read = is_trained
    if RATIO_MASK in inputs:
        if not np.isin(inputs[RATIO_MASK], (0, 1)).all():
            raise InputError(f"{RATIO_MASK} must hold only 0 and 1")
        sequence[RATIO_MASK] = inputs[RATIO_MASK]
        is_read = is_trained | (inputs[RATIO_MASK] != 0)
    if not np.isfinite(inputs["logprobs"][is_read]).all():
        raise InputError("logprobs holds NaN or infinity at a position that is trained")
    sequence["loss_mask"] = is_trained
    sequence["advantages"] = inputs["advantages"]
    sequence["old_logprobs"] = inputs["logprobs"]


def _array(tensor: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if tensor.dtype not in _DTYPES:
        raise InputError(f"{name} must be float32 or int64")
    is_sparse = tensor.HasField("sparse_csr")
    values = _from_bytes(tensor.sparse_csr.values if is_sparse else tensor.dense, _DTYPES[tensor.dtype], name)
    given = tuple(tensor.shape) or (len(values),)
    if given != shape or (not is_sparse and len(values) != math.prod(shape)):
        raise InputError(f"{name} has the shape {list(given)}, and needs {list(shape)}: one entry for each input token")
    if not is_sparse:
        return values.reshape(shape)
    bounds = _from_bytes(tensor.sparse_csr.crow_indices, np.int64, name)
    columns = _from_bytes(tensor.sparse_csr.col_indices, np.int64, name)
    is_sound = len(shape) == 2 and len(bounds) == shape[0] + 1 and bounds[0] == 0 and (np.diff(bounds) >= 0).all()
    if not (is_sound and bounds[-1] == len(columns) == len(values) and ((columns >= 0) & (columns < shape[1])).all()):
        raise InputError(f"{name} is no sound sparse matrix")
    dense = np.zeros(shape, values.dtype)
    dense[np.arange(shape[0]).repeat(np.diff(bounds)), columns] = values
    return dense


def _from_bytes(data: bytes, dtype: type, name: str) -> np.ndarray:
    if len(data) % np.dtype(dtype).itemsize:
        raise InputError(f"{name} is cut off")
    return np.frombuffer(data, dtype)
