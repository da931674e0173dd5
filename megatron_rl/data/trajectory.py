"""What an episode leaves behind: its turns, kept so that no token of a growing conversation is stored twice."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

_NO_TOKENS = np.empty(0, np.int32)


@dataclass
class Turn:
    """One response. Its prompt is the first `reused` tokens of the last turn's prompt and response, then `added`."""

    reused: int
    added: np.ndarray  # int32; in a first turn this is the whole prompt
    response: np.ndarray  # int32
    columns: dict[str, np.ndarray]  # one value for each response token; "sampler_logprobs" is always there
    reward: float
    keep: bool = True  # a dropped turn has weight 0 and still counts in baselines and divisors
    truncated: bool = False
    version: int | None = None  # the oldest weights behind the response, in completed steps

    @property
    def length(self) -> int:
        """The tokens of the prompt and the response together."""
        return self.reused + len(self.added) + len(self.response)


@dataclass
class Trajectory:
    group: str
    turns: list[Turn] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def reward(self) -> float:
        return sum(turn.reward for turn in self.turns)

    def prompts(self) -> Iterator[np.ndarray]:
        """The ids that the sampler saw in each turn. They come one at a time, since all together are quadratic."""
        context = _NO_TOKENS
        for turn in self.turns:
            prompt = np.concatenate([context[: turn.reused], turn.added])
            yield prompt
            context = np.concatenate([prompt, turn.response])


class Recorder:
    """Adds turns to a trajectory from their whole prompts."""

    def __init__(self, trajectory: Trajectory) -> None:
        self.trajectory = trajectory
        self.context = _NO_TOKENS  # the last turn's prompt and response

    def record(self, prompt: np.ndarray, response: np.ndarray, columns: dict[str, np.ndarray], reward: float) -> Turn:
        reused = common_prefix_length(self.context, prompt)
        added = prompt[reused:].copy() if reused else prompt  # a view would keep the whole prompt in memory
        self.trajectory.turns.append(turn := Turn(reused, added, response, columns, reward))
        self.context = np.concatenate([prompt, response])
        return turn


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def by_group(trajectories: list[Trajectory]) -> list[list[Trajectory]]:
    """Groups in order of first appearance."""
    groups: dict[str, list[Trajectory]] = {}
    for trajectory in trajectories:
        groups.setdefault(trajectory.group, []).append(trajectory)
    return list(groups.values())


def is_tied(group: list[Trajectory]) -> bool:
    return len({trajectory.reward for trajectory in group}) <= 1
