"""What an episode leaves behind, and the checks on what its environment or agent says of it."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_rl.data.environment import Messages, Outcome, Response
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.data.values import is_number
from megatron_rl.runtime.errors import excerpt
from megatron_rl.runtime.redaction import without_known_secrets

MAX_TEXT_CHARACTERS = 8000  # of an error, an answer or a reward's text that is stored
MAX_METRICS = 1000
MAX_METRIC_NAME = 200


class EpisodeFailed(Exception):
    """The task's own code failed. It costs this episode, and is never taken for a reward."""


@dataclass
class Episode:
    trajectory: Trajectory
    response: str = ""  # the latest, for reports
    conclusion: str = ""  # of the latest response, after its reasoning, for votes and diagnoses
    first_server: str = ""  # the one that sampled the first turn
    error: str | None = None
    skipped: bool = False
    overlong: bool = False  # skipped since its held-out prompt is too long
    context_full: bool = False
    rerendered_turns: int = 0  # whose prompt does not go on from the ids of an earlier turn
    tool_calls: int = 0
    bad_tool_calls: int = 0
    score: float = 0.0  # the reward before any length penalty
    right: bool = False
    texts: dict[str, str] = field(default_factory=dict)
    transcript: Messages = field(default_factory=list)  # the prompt, each response and each feedback
    last_response: Response | None = None  # kept only until reward.group_fn has seen it

    @property
    def is_scored(self) -> bool:
        return self.error is None and not self.skipped

    def part(self, key: str | None) -> float:
        """An episode without that part has its score stand for it, since sources may have different rewards."""
        if key == "reward":
            return self.trajectory.reward
        if key is None or key == "score":
            return self.score
        return self.trajectory.metrics.get(key, self.score)

    def take_notes(self, outcome: Outcome) -> None:
        """A later outcome's value replaces an earlier one's."""
        numbers = {str(name): float(value) for name, value in outcome.metrics.items()}
        self.trajectory.metrics |= {name: value for name, value in numbers.items() if is_number(value)}
        self.texts |= {str(name): shortened(text) for name, text in outcome.texts.items()}


def shortened(text: str) -> str:
    half = MAX_TEXT_CHARACTERS // 2
    if len(text) > MAX_TEXT_CHARACTERS:
        text = without_known_secrets(text)
    return text if len(text) <= MAX_TEXT_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def checked_outcome(outcome: Any) -> Outcome:
    def real(value: Any) -> bool:
        return isinstance(value, numbers.Real | np.bool_)

    if not isinstance(outcome, Outcome) or not isinstance(outcome.feedback, str | list):
        raise EpisodeFailed(
            f"step must return an Outcome with text or messages as its feedback, not {excerpt(outcome)}"
        )
    if outcome.inline and not isinstance(outcome.feedback, str):
        raise EpisodeFailed(f"inline feedback must be text, not {excerpt(outcome.feedback)}")
    if outcome.reward is not None and not (real(outcome.reward) and abs(outcome.reward) < 1e38):
        raise EpisodeFailed(f"the reward must be a finite number, not {excerpt(outcome.reward)}")
    if not (real(outcome.keep_probability) and 0 <= outcome.keep_probability <= 1):
        raise EpisodeFailed(f"keep_probability must be from 0 to 1, not {excerpt(outcome.keep_probability)}")
    if not isinstance(outcome.metrics, dict) or not all(map(real, outcome.metrics.values())):
        raise EpisodeFailed(f"metrics must map names to numbers, not {excerpt(outcome.metrics)}")
    if not isinstance(outcome.texts, dict) or not all(isinstance(text, str) for text in outcome.texts.values()):
        raise EpisodeFailed(f"texts must map names to text, not {excerpt(outcome.texts)}")
    if len(outcome.metrics) > MAX_METRICS:
        raise EpisodeFailed(f"there are {len(outcome.metrics):,} metrics, and at most {MAX_METRICS:,} are logged")
    for name, value in outcome.metrics.items():
        if not str(name).isprintable() or len(str(name)) > MAX_METRIC_NAME:
            raise EpisodeFailed(
                f"a metric's name must be up to {MAX_METRIC_NAME} printable characters: {excerpt(name)}"
            )
        if 1e38 <= abs(value) < math.inf:  # NaN and infinity only say that an episode has no such value
            raise EpisodeFailed(f"the metric {name} must be below 1e38, not {excerpt(value)}")
    return outcome
