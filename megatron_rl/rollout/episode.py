"""Plays one episode: the only path from a problem to a trajectory."""

import asyncio
import hashlib
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_rl.config.schema import Config, EvalConfig, RolloutConfig
from megatron_rl.data.trajectory import Recorder, Trajectory
from megatron_rl.data.values import is_number
from megatron_rl.rollout.guarded_environment import EpisodeFailed, GuardedEnvironment
from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.runtime.redaction import secret_striker
from megatron_rl.servers.fleet import Affinity, Fleet
from megatron_rl.tasks.chat import Chat
from megatron_rl.tasks.conversation import Conversation
from megatron_rl.tasks.environment import Environment, Messages, Outcome, Response
from megatron_rl.tasks.messages import Tools, checked_prompt

MAX_TEXT_CHARACTERS = 8000  # of an error, an answer or a reward's text that is stored
MAX_METRICS, MAX_METRIC_NAME = 1000, 200


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


@dataclass
class Episode:
    trajectory: Trajectory
    response: str = ""  # the latest, for reports
    first_server: str = ""  # the one that sampled the first turn
    error: str | None = None
    skipped: bool = False
    context_full: bool = False
    score: float = 0.0  # the reward before any length penalty
    right: bool = False
    texts: dict[str, str] = field(default_factory=dict)
    transcript: Messages = field(default_factory=list)  # the prompt, each response and each feedback
    last_response: Response | None = None  # kept only until reward.group_fn has seen it

    def take_notes(self, outcome: Outcome, strike_secrets: Callable[[str], str]) -> None:
        """A later outcome's value replaces an earlier one's."""
        numbers = {str(name): float(value) for name, value in outcome.metrics.items()}
        self.trajectory.metrics |= {name: value for name, value in numbers.items() if is_number(value)}
        self.texts |= {str(name): shortened(strike_secrets(text)) for name, text in outcome.texts.items()}


@dataclass
class Player:
    config: Config
    fleet: Fleet
    chat: Chat
    context_tokens: int

    def __post_init__(self) -> None:
        # More than the servers take at once, since an episode spends some of its time in its environment.
        usual = 4 * len(self.fleet.servers) * self.config.server.max_concurrent_requests
        self.in_flight = asyncio.Semaphore(self.config.rollout.max_episodes_in_flight or usual)
        self.strike_secrets = secret_striker(self.config.users_arguments)

    async def play(
        self,
        make: Callable[[], Environment],
        tools: Tools | None,
        group: str,
        seed: int,
        affinity: Affinity,
        sampling: RolloutConfig | EvalConfig,
        limit_seconds: float | None,
    ) -> Episode:
        episode, environment = Episode(Trajectory(group)), GuardedEnvironment(make, limit_seconds)
        try:
            async with self.in_flight:
                await environment.run(self._play(episode, environment, tools, seed, affinity, sampling))
        except (EpisodeFailed, InputError) as error:
            episode.error = shortened(self.strike_secrets(str(error)))
        return episode

    async def _play(
        self,
        episode: Episode,
        environment: GuardedEnvironment,
        tools: Tools | None,
        seed: int,
        affinity: Affinity,
        sampling: RolloutConfig | EvalConfig,
    ) -> None:
        settings, turns = self.config.environment, episode.trajectory.turns
        recorder = Recorder(episode.trajectory)
        prompt = checked_prompt(await environment.start(), "the first prompt")
        conversation = Conversation(self.chat, prompt, settings.history == "template", tools)
        episode.transcript += conversation.messages
        max_new_tokens = sampling.max_new_tokens or self.config.rollout.max_new_tokens
        for_training = isinstance(sampling, RolloutConfig)
        while (room := self.context_tokens - len(conversation.tokens)) > 0:
            parameters = {
                "max_new_tokens": min(max_new_tokens, room),
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "stop_token_ids": self.chat.stop_ids,
                "sampling_seed": derive_seed(seed, len(turns)),
            }
            generation = await self.fleet.generate(conversation.tokens, parameters, affinity, for_training)
            response = conversation.response(generation.tokens.tolist(), generation.truncated, generation.texts)
            episode.response, episode.first_server = response.text, episode.first_server or generation.server
            episode.context_full = generation.truncated and room < max_new_tokens
            episode.transcript.append({"role": "assistant", "content": response.text})
            episode.last_response = response if self.config.reward.group_fn else None
            outcome = checked_outcome(await environment.step(response))
            if outcome.reward is None:
                episode.skipped = True
                return
            keep = derive_seed(seed, len(turns), "keep") / 2**31 < float(outcome.keep_probability)
            seen = np.array(conversation.tokens, dtype=np.int32)
            turn = recorder.record(
                seen, generation.tokens, generation.columns, float(outcome.reward), generation.input_columns
            )
            turn.keep, turn.version, turn.truncated = keep, generation.version, generation.truncated
            episode.take_notes(outcome, self.strike_secrets)
            if outcome.done or len(turns) == settings.max_turns:
                return
            conversation.advance(response, outcome.feedback)
            episode.transcript.append({"role": "user", "content": outcome.feedback})
        if not turns:
            raise EpisodeFailed(
                f"its prompt of {len(conversation.tokens)} tokens fills the {self.context_tokens}-token context"
            )
        episode.context_full = turns[-1].truncated = True


def shortened(text: str) -> str:
    half = MAX_TEXT_CHARACTERS // 2
    return text if len(text) <= MAX_TEXT_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def checked_outcome(outcome: Any) -> Outcome:
    def real(value: Any) -> bool:
        return isinstance(value, numbers.Real | np.bool_)

    if not isinstance(outcome, Outcome) or not isinstance(outcome.feedback, str):
        raise EpisodeFailed(f"step must return an Outcome with text as its feedback, not {excerpt(outcome)}")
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
