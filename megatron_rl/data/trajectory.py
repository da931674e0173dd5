"""The record that passes from rollout to training, and its line in a rollout file."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_rl.runtime.errors import InputError, excerpt


@dataclass
class Turn:
    prompt: np.ndarray  # int32 ids that the sampler saw
    response: np.ndarray  # int32 ids that it produced
    logprobs: np.ndarray  # float32, the sampler's, one for each response id
    reward: float
    keep: bool = True  # a dropped turn has weight 0 and still counts in baselines and divisors
    truncated: bool = False
    version: int | None = None  # the oldest weights behind the response, in completed steps


@dataclass
class Trajectory:
    group: str
    turns: list[Turn]
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def reward(self) -> float:
        return sum(turn.reward for turn in self.turns)

    def to_line(self, step: int) -> str:
        turns = [
            {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in vars(turn).items()}
            for turn in self.turns
        ]
        return json.dumps({"step": step, "group": self.group, "turns": turns, "metrics": self.metrics}) + "\n"

    @classmethod
    def from_record(cls, record: dict[str, Any], vocab_size: int) -> "Trajectory":
        group, turns, metrics = record.get("group"), record.get("turns"), record.get("metrics")
        if type(group) not in (str, int):
            raise InputError(f"group must be a string or a whole number, not {excerpt(group)}")
        if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
            raise InputError("turns must be a list of one or more objects")
        numbers = {k: v for k, v in metrics.items() if is_number(v)} if isinstance(metrics, dict) else {}
        return cls(str(group), [_read_turn(turn, f"turns[{i}]", vocab_size) for i, turn in enumerate(turns)], numbers)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38 and math.isfinite(value)


def token_ids(values: Any, name: str, vocab_size: int) -> np.ndarray:
    ids = _vector(values, "iu")
    if ids is None or not len(ids):
        raise InputError(f"{name} must be a list of one or more token ids, not {excerpt(values)}")
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise InputError(
            f"{name} holds token id {outside[0]}, outside the model's vocabulary of {vocab_size}; "
            "use ids from this model's tokenizer"
        )
    return ids.astype(np.int32)


def by_group(trajectories: list[Trajectory]) -> list[list[Trajectory]]:
    """Groups in order of first appearance."""
    groups: dict[str, list[Trajectory]] = {}
    for trajectory in trajectories:
        groups.setdefault(trajectory.group, []).append(trajectory)
    return list(groups.values())


def is_tied(group: list[Trajectory]) -> bool:
    return len({trajectory.reward for trajectory in group}) <= 1


def _vector(values: Any, kinds: str) -> np.ndarray | None:
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    return array if array.ndim == 1 and array.dtype.kind in kinds else None


def _read_turn(turn: dict[str, Any], where: str, vocab_size: int) -> Turn:
    if missing := [key for key in ("prompt", "response", "logprobs", "reward") if key not in turn]:
        raise InputError(f"{where} lacks {', '.join(missing)}")
    prompt, response = (token_ids(turn[key], f"{where}.{key}", vocab_size) for key in ("prompt", "response"))
    logprobs = _vector(turn["logprobs"], "iuf")
    if logprobs is None or len(logprobs) != len(response) or not (np.abs(logprobs) < 1e38).all():
        raise InputError(f"{where}.logprobs must hold {len(response)} finite numbers, one for each response token")
    if not is_number(turn["reward"]):
        raise InputError(f"{where}.reward must be a finite number, not {excerpt(turn['reward'])}")
    keep, version = turn.get("keep", True), turn.get("version")
    if not isinstance(keep, bool):
        raise InputError(f"{where}.keep must be true or false, not {excerpt(keep)}")
    truncated, version = turn.get("truncated") is True, version if type(version) is int else None
    return Turn(prompt, response, logprobs.astype(np.float32), float(turn["reward"]), keep, truncated, version)
