"""A step's trajectories, and the metrics that describe them."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.data.sequence import Sequence
from megatron_rl.data.trajectory import Trajectory, Turn, by_group, is_tied

type GapSamples = dict[str, list[Sequence]]  # a few tokens from each server, which the trainer scores too
type Grades = list[tuple[float, bool]]  # for each episode of a group: the score that may tie, and whether it is right


@dataclass
class RetiredPrompts:
    data: str  # the digest of the rows that they are numbered among
    rows: list[int]


class UsedPrompts(NamedTuple):
    """Positions in the run's order of prompts. Groups that are still in the buffer leave gaps among them."""

    taken: int = 0  # all below this
    ahead: tuple[int, ...] = ()  # and these
    passed_over: tuple[int, ...] = ()  # and so many more of each weighted source, which made up for unusable rows
    retired: RetiredPrompts | None = None  # whose positions are passed over

    @property
    def total(self) -> int:
        return self.taken + len(self.ahead)


@dataclass
class Batch:
    trajectories: list[Trajectory]
    metrics: dict[str, float]
    samples: list[dict[str, Any]] = field(default_factory=list)  # a few episodes as text
    failures: list[dict[str, Any]] = field(default_factory=list)
    used_prompts: UsedPrompts = field(default_factory=UsedPrompts)  # by this step and those before it
    gap_samples: GapSamples = field(default_factory=dict)
    diagnosis: str | None = None  # why nearly no episode is right


@dataclass
class Evaluation:
    metrics: dict[str, float]
    responses: list[dict[str, Any]] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)


def size_metrics(trajectories: list[Trajectory]) -> dict[str, float]:
    """What every batch has, whether it was sampled or not."""
    turns = [turn for trajectory in trajectories for turn in trajectory.turns]
    return {
        "rollout/trajectories": len(trajectories),
        "rollout/turns_mean": len(turns) / len(trajectories),
        "rollout/tokens": sum(turn.length for turn in turns),
        "rollout/response_tokens_mean": fmean(len(turn.response) for turn in turns),
    }


def sample_metrics(trajectories: list[Trajectory], step: int, played: list[Grades] | None = None) -> dict[str, float]:
    """Those of a batch that was sampled and rewarded, with its size.

    The shares of groups that are all right or all wrong cover `played`, or by default the batch's own groups.
    """
    turns = [turn for trajectory in trajectories for turn in trajectory.turns]
    rewards = [trajectory.reward for trajectory in trajectories]
    groups = [_stored_grades(group) for group in by_group(trajectories)]
    played = played or groups
    tied = _tied(played)
    all_right = sum(all(right for _, right in grades) for grades in tied)
    return {
        **_reward_parts(trajectories),
        "reward/mean": fmean(rewards),
        "reward/std": pstdev(rewards),
        **size_metrics(trajectories),
        "rollout/truncated_fraction": fmean(turn.truncated for turn in turns),
        "rollout/dropped_turn_fraction": fmean(not turn.keep for turn in turns),
        "rollout/tied_group_fraction": len(_tied(groups)) / len(groups),
        "rollout/all_right_fraction": all_right / len(played),
        "rollout/all_wrong_fraction": (len(tied) - all_right) / len(played),
        **_staleness(turns, step),
    }


def _staleness(turns: list[Turn], step: int) -> dict[str, float]:
    """Over the tokens whose version is known."""
    largest = 0
    total = 0
    tokens = 0
    for turn in turns:
        if turn.versions is not None:
            lags = np.maximum(step - 1.0 - turn.versions, 0)
            largest = max(largest, int(lags.max()))
            total += int(lags.sum())
            tokens += len(lags)
    return {"rollout/staleness": largest, "rollout/staleness_mean": total / max(tokens, 1)}


def source_metrics(source: str, values: dict[str, float], sources: set[str], keep_best: str | None) -> dict[str, float]:
    """Names a source's held-out figures. A lone eval.jsonl would repeat the totals, so it gets only `keep_best`."""
    metrics = {f"eval/{source}/{name}": value for name, value in values.items()}
    return {name: value for name, value in metrics.items() if sources != {"eval"} or name == keep_best}


def _stored_grades(group: list[Trajectory]) -> Grades:
    return [(trajectory.reward, trajectory.notes.get("right", trajectory.reward >= 1)) for trajectory in group]


def _tied(groups: list[Grades]) -> list[Grades]:
    return [grades for grades in groups if is_tied(score for score, _ in grades)]


def _reward_parts(trajectories: list[Trajectory]) -> dict[str, float]:
    """Means over the episodes that report each."""
    values = defaultdict(list)
    for trajectory in trajectories:
        for name, value in trajectory.metrics.items():
            values[name].append(value)
    return {f"reward/{name}": fmean(values[name]) for name in sorted(values)}
