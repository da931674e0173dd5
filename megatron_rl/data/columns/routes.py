"""The experts that the sampler chose: an input column of shape [positions, expert layers, experts per token]."""

import numpy as np

from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.errors import InputError

ROUTES = "routes"  # the column's name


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
