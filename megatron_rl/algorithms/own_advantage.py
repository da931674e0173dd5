"""Calls a user's advantage function on one group, and checks what comes back."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from megatron_rl.config.schema import ESTIMATORS, AlgorithmConfig
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.runtime.errors import InputError, excerpt, suggestion
from megatron_rl.runtime.imports import import_object

INPUTS = ("rewards", "turn_rewards", "response_tokens", "truncated", "metrics", "step_rewards")


def own_advantages(algorithm: AlgorithmConfig, group: list[Trajectory], step_rewards: np.ndarray) -> list[list[float]]:
    """One for each turn of each trajectory."""
    function = import_object(algorithm.advantage)
    offered = {
        "rewards": np.array([trajectory.reward for trajectory in group], np.float64),
        "turn_rewards": [[turn.reward for turn in trajectory.turns] for trajectory in group],
        "response_tokens": np.array([sum(len(turn.response) for turn in trajectory.turns) for trajectory in group]),
        "truncated": np.array([any(turn.truncated for turn in trajectory.turns) for trajectory in group]),
        "metrics": [dict(trajectory.metrics) for trajectory in group],
        "step_rewards": step_rewards.copy(),
    }
    taken = {name: offered[name] for name in inspect.signature(function).parameters if name in offered}
    result = function(**taken, **algorithm.advantage_config)
    try:
        rows = [_by_turn(own, len(trajectory.turns)) for own, trajectory in zip(result, group, strict=True)]
    except (TypeError, ValueError):
        raise InputError(
            f"algorithm.advantage must return a finite number, or one for each turn, for each of {len(group)} "
            f"trajectories, but gave {excerpt(result, 200)} for the rewards {excerpt(offered['turn_rewards'], 200)}"
        ) from None
    return rows


def _by_turn(advantage: Any, turns: int) -> list[float]:
    values = np.asarray(advantage, np.float64)
    if values.shape not in ((), (turns,)) or not (np.abs(values) < 1e38).all():
        raise ValueError
    return np.broadcast_to(values, turns).tolist()


def advantage_problems(algorithm: AlgorithmConfig) -> Iterator[tuple[str, str]]:
    """Pairs of the key at fault and what is wrong."""
    name = algorithm.advantage
    if name in ESTIMATORS:
        if algorithm.advantage_config:
            yield "advantage_config", f"has no effect with {name}, and is for a function of your own; remove it"
        return
    if ":" not in name:
        yield (
            "advantage",
            f"{name!r} is none of {', '.join(ESTIMATORS)} or an import path{suggestion(name, ESTIMATORS)}",
        )
        return
    try:
        signature = inspect.signature(import_object(name))
        signature.bind(**{own: None for own in signature.parameters if own in INPUTS}, **algorithm.advantage_config)
    except InputError as error:
        yield "advantage", str(error)
    except TypeError as error:
        offer = f"it may take {', '.join(INPUTS)} and the keys of algorithm.advantage_config"
        yield "advantage", f"{name} cannot be called ({error}); {offer}"
