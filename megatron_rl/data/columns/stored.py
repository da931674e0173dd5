"""Arrays and ragged columns in a line of JSON: nested lists, or an object with their bytes in base64."""

import base64
import itertools
from typing import Any

import numpy as np

from megatron_rl.data.columns.ragged import Ragged
from megatron_rl.data.values import as_vector
from megatron_rl.runtime.errors import InputError, excerpt

STORED_TYPES = {"uint8": "u1", "int16": "<i2", "int32": "<i4", "float32": "<f4"}
AN_OBJECT = f"an object with a dtype ({', '.join(STORED_TYPES)}), a shape, and that many values in base64"


def encode_array(array: np.ndarray) -> dict[str, Any]:
    data = array.astype(STORED_TYPES[array.dtype.name], copy=False).tobytes()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "base64": base64.b64encode(data).decode()}


def decode_array(stored: Any, name: str) -> np.ndarray:
    try:
        if not isinstance(stored, dict):
            return np.asarray(stored)
        data = base64.b64decode(stored["base64"], validate=True)
        return np.frombuffer(data, STORED_TYPES[stored["dtype"]]).reshape(stored["shape"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{name} must be evenly nested lists, or {AN_OBJECT}, not {excerpt(stored)}") from None


def encode_ragged(column: Ragged) -> dict[str, Any]:
    if (column.lengths == column.width).all():
        return encode_array(column.padded(column.width, 0))
    return encode_array(column.values) | {"lengths": column.lengths.tolist()}


def decode_ragged(stored: Any, name: str, rows: int, dtype: type[np.int64 | np.float32]) -> Ragged:
    """Also takes a matrix."""
    is_whole = dtype is np.int64
    values, lengths = _flattened(stored, name)
    is_aligned = lengths is not None and len(lengths) == rows and lengths.min() >= 0
    numbers = as_vector(values, "iu" if is_whole else "iuf") if len(values) else np.empty(0)
    if lengths is None or not is_aligned or numbers is None or len(numbers) != lengths.sum():
        raise InputError(
            f"{name} must hold one list of {'token ids' if is_whole else 'numbers'} for each of the {rows} response "
            f"tokens, not {excerpt(stored)}"
        )
    with np.errstate(over="ignore"):
        return Ragged(numbers.astype(dtype), lengths.astype(np.int32))


def _flattened(stored: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """All the values, and the rows' lengths if it has rows."""
    if isinstance(stored, dict):
        array = decode_array(stored, name)
        if "lengths" in stored:
            return array.reshape(-1), as_vector(stored["lengths"], "iu")
        stored = array
    if isinstance(stored, np.ndarray) and stored.ndim == 2:
        return stored.reshape(-1), np.full(len(stored), stored.shape[1])
    if isinstance(stored, list | tuple) and all(isinstance(row, list | tuple) for row in stored):
        return list(itertools.chain.from_iterable(stored)), np.array([len(row) for row in stored])
    return [], None
