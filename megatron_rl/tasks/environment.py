"""The interface between a task and the rollout loop."""

from dataclasses import dataclass, field
from typing import Any, Protocol

type Message = dict[str, Any]
type Messages = list[Message]


@dataclass(frozen=True)
class Problem:
    """One row of a prompt file."""

    prompt: str | Messages
    answer: Any = None  # numbers become text, so that every file format gives the same
    row: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Response:
    text: str  # without special tokens
    tokens: list[int] = field(default_factory=list)
    truncated: bool = False


@dataclass(frozen=True)
class SampledResponse(Response):
    """With what only the built-in conventions for rewards need."""

    prompt_text: str = field(default="", repr=False)  # as the template rendered it
    prompt_tokens: list[int] = field(default_factory=list, repr=False)
    message: str = field(default="", repr=False)  # the assistant's whole turn, with any start that the prompt gave it


@dataclass(frozen=True)
class Outcome:
    reward: float | None  # None leaves the episode out of training without counting as a failure
    feedback: str = ""  # the next user message
    done: bool = True
    metrics: dict[str, float] = field(default_factory=dict)  # a later turn's value replaces an earlier one's
    keep_probability: float = 1.0  # the chance that this turn is trained
    texts: dict[str, str] = field(default_factory=dict)  # stored with the episode, such as a judge's reasons


class Environment(Protocol):
    """Made anew for each episode, as `cls(problem, **environment.args)`.

    It may also have an `async def close(self)`, which runs however the episode ends.
    """

    async def start(self) -> str | Messages:
        """The first prompt."""

    async def step(self, response: Response) -> Outcome:
        """Judges one response."""
