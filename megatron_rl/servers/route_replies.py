"""Reads the experts that a server chose out of its reply."""

import base64
from typing import Any

import numpy as np

from megatron_rl.data.routes import checked_routes
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.errors import RunError

RETURN_ROUTES_FLAG = "--enable-return-routed-experts"


def read_routes(meta: dict[str, Any], positions: int, model: Architecture, server: str) -> np.ndarray:
    """A fault here lies in how the server was started, so it ends the run and the request is not sent again."""
    if not meta.get("routed_experts"):
        raise RunError(
            f"{server} returns no routed experts, which algorithm.replay_routes needs. Start it with "
            f"{RETURN_ROUTES_FLAG}, as `megatron-rl serve` does for this config, "
            "or set algorithm.replay_routes to false"
        )
    try:
        values = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
        by_layer = values.reshape(positions, len(model.layers), -1)
        if len(model.expert_layers) < len(model.layers):  # SGLang fills the dense layers' rows with zeros
            by_layer = by_layer[:, model.expert_layers]
        return checked_routes(by_layer, "its reply", model)
    except (TypeError, ValueError) as error:
        raise RunError(
            f"{server} returns routed experts that do not fit model.path ({error}). Check that it serves this model, "
            "and that its --moe-runner-backend records the experts, or set algorithm.replay_routes to false"
        ) from None
