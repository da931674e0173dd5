"""The experts that the sampler chose: an input column of shape [positions, expert layers, experts per token]."""

import base64
from typing import Any

import numpy as np

from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.errors import InputError, excerpt

ROUTES = "routes"  # the column's name
_STORED_TYPES = {"uint8": "u1", "int16": "<i2", "int32": "<i4"}


def checked_routes(values: np.ndarray, name: str, model: Architecture) -> np.ndarray:
    """Gives them in the smallest type that holds them, with each token's experts sorted so that routes compare."""
    experts = model.experts
    layers = len(model.expert_layers)
    assert experts
    if values.dtype.kind not in "iu" or values.shape[1:] != (layers, experts.per_token):
        raise InputError(
            f"{name} must give each position {layers} expert layers of {experts.per_token} whole numbers, "
            f"but has the shape {list(values.shape)} and the type {values.dtype}"
        )
    if values.size and not 0 <= values.min() <= values.max() < experts.count:
        raise InputError(f"{name} must number the experts from 0 to {experts.count - 1}")
    routes = np.sort(values.astype(np.uint8 if experts.count <= 256 else np.int16), axis=-1)
    if (routes[..., 1:] == routes[..., :-1]).any():
        raise InputError(f"{name} gives a token the same expert twice in one layer")
    return routes


def encode_routes(routes: np.ndarray) -> dict[str, Any]:
    data = routes.astype(_STORED_TYPES[routes.dtype.name], copy=False).tobytes()
    return {"dtype": routes.dtype.name, "shape": list(routes.shape), "base64": base64.b64encode(data).decode()}


def decode_routes(stored: Any, name: str, model: Architecture) -> np.ndarray:
    """Reads nested lists, or the object that `encode_routes` writes."""
    try:
        if isinstance(stored, dict):
            data = base64.b64decode(stored["base64"], validate=True)
            values = np.frombuffer(data, _STORED_TYPES[stored["dtype"]]).reshape(stored["shape"])
        else:
            values = np.asarray(stored)
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{name} must be evenly nested lists, or an object with a dtype ({', '.join(_STORED_TYPES)}), a shape, "
            f"and that many values in base64, not {excerpt(stored)}"
        ) from None
    return checked_routes(values, name, model)
