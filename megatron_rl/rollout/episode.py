"""Plays one episode: the only path from a problem to a trajectory."""

import asyncio
import hashlib
import math
import numbers
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_rl.config.schema import Config, EvalConfig, RolloutConfig
from megatron_rl.errors import InputError, RunError, excerpt
from megatron_rl.rollout.fleet import Fleet, Route
from megatron_rl.tasks.chat import Chat, Conversation
from megatron_rl.tasks.environment import Environment, Outcome, Response
from megatron_rl.tasks.prompts import checked_prompt
from megatron_rl.tracking.redaction import strike_secrets
from megatron_rl.trajectory import Trajectory, Turn, is_number


class EpisodeFailed(Exception):
    """The task's own code failed. It costs this episode, and is never taken for a reward."""


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


@dataclass
class Episode:
    trajectory: Trajectory
    response: str = ""  # the latest, for reports
    error: str | None = None
    skipped: bool = False
    seconds_in_environment: float = field(default=0.0, repr=False)


@dataclass
class Player:
    config: Config
    fleet: Fleet
    chat: Chat
    context_tokens: int

    async def play(
        self, make: Callable[[], Environment], group: str, seed: int, route: Route, sampling: RolloutConfig | EvalConfig
    ) -> Episode:
        episode = Episode(Trajectory(group, []))
        try:
            await self._play(episode, make, seed, route, sampling)
        except (EpisodeFailed, InputError) as error:
            episode.error = strike_secrets(str(error), [self.config.reward.args, self.config.environment.args])
        return episode

    async def _play(
        self,
        episode: Episode,
        make: Callable[[], Environment],
        seed: int,
        route: Route,
        sampling: RolloutConfig | EvalConfig,
    ) -> None:
        async def start() -> tuple[Environment, Any]:
            environment = make()
            return environment, await environment.start()

        settings, turns = self.config.environment, episode.trajectory.turns
        environment, prompt = await self._guarded(episode, start)
        conversation = Conversation(
            self.chat, checked_prompt(prompt, "the first prompt"), settings.history == "template"
        )
        while (room := self.context_tokens - len(conversation.tokens)) > 0:
            parameters = {
                "max_new_tokens": min(sampling.max_new_tokens or self.config.rollout.max_new_tokens, room),
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "stop_token_ids": self.chat.stop_ids,
                "sampling_seed": derive_seed(seed, len(turns)),
            }
            generation = await self.fleet.generate(conversation.tokens, parameters, route)
            tokens = generation.tokens.tolist()
            response = Response(self.chat.decode(tokens), tokens, generation.truncated)
            episode.response = response.text
            outcome = _checked(await self._guarded(episode, environment.step, response))
            if outcome.reward is None:
                episode.skipped = True
                return
            cut = self.config.rollout.truncated if generation.truncated and sampling is self.config.rollout else "keep"
            reward = float(outcome.reward) - self.config.rollout.truncation_penalty * (cut == "penalize")
            keep = cut != "mask" and derive_seed(seed, len(turns), "keep") / 2**31 < float(outcome.keep_probability)
            seen = np.array(conversation.tokens, dtype=np.int32)
            turns.append(
                Turn(seen, generation.tokens, generation.logprobs, reward, keep, response.truncated, generation.version)
            )
            extras = {str(name): float(value) for name, value in outcome.metrics.items()}
            episode.trajectory.metrics |= {name: value for name, value in extras.items() if is_number(value)}
            if outcome.done or len(turns) == settings.max_turns:
                return
            conversation.advance(response, outcome.feedback)
        if not turns:
            raise EpisodeFailed(
                f"its prompt of {len(conversation.tokens)} tokens fills the {self.context_tokens}-token context"
            )

    async def _guarded(self, episode: Episode, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        settings, started = self.config.environment, time.monotonic()
        # A reward has a timeout of its own, which leaves out the wait for a free worker.
        remaining = settings.timeout_seconds - episode.seconds_in_environment if settings.name else None
        try:
            async with asyncio.timeout(remaining) as timeout:
                return await method(*arguments)
        except RunError as error:
            raise EpisodeFailed(str(error)) from None
        except (Exception, SystemExit) as error:
            if timeout.expired():
                raise EpisodeFailed(f"it passed environment.timeout_seconds ({settings.timeout_seconds:g})") from None
            raise EpisodeFailed("".join(traceback.format_exception(error, limit=-3)).rstrip()) from None
        finally:
            episode.seconds_in_environment += time.monotonic() - started


def _checked(outcome: Any) -> Outcome:
    def real(value: Any) -> bool:
        return isinstance(value, numbers.Real | np.bool_)

    if not isinstance(outcome, Outcome) or not isinstance(outcome.feedback, str):
        raise EpisodeFailed(f"step must return an Outcome with text as its feedback, not {excerpt(outcome)}")
    if outcome.reward is not None and not (real(outcome.reward) and math.fabs(outcome.reward) < 1e38):
        raise EpisodeFailed(f"the reward must be a finite number, not {excerpt(outcome.reward)}")
    if not (real(outcome.keep_probability) and 0 <= outcome.keep_probability <= 1):
        raise EpisodeFailed(f"keep_probability must be from 0 to 1, not {excerpt(outcome.keep_probability)}")
    if not isinstance(outcome.metrics, dict) or not all(map(real, outcome.metrics.values())):
        raise EpisodeFailed(f"metrics must map names to numbers, not {excerpt(outcome.metrics)}")
    return outcome
