"""Samples an episode's turns and keeps their tokens. Environments and agents both go through it.

So a turn is always trained on the very ids that the server was sent, and on those that it gave back.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import numpy as np

from megatron_rl.chat.conversation import Conversation
from megatron_rl.chat.template import Chat
from megatron_rl.chat.tool_calls import ResponseParser
from megatron_rl.config.schema import Config, EvalConfig, RolloutConfig
from megatron_rl.data.environment import SampledResponse, ToolCall
from megatron_rl.data.trajectory import Recorder, Trajectory, Turn
from megatron_rl.episodes.abort_switch import AbortSwitch
from megatron_rl.episodes.episode import Episode, derive_seed, shortened
from megatron_rl.episodes.guarded_environment import EpisodeFailed
from megatron_rl.episodes.stop_strings import Stops, generate_until
from megatron_rl.episodes.teacher import Teacher
from megatron_rl.runtime.errors import InputError
from megatron_rl.servers.fleet import Affinity, Fleet
from megatron_rl.servers.replies import Generation

type Play = Callable[["EpisodeRecorder"], Awaitable[None]]


@dataclass
class Player:
    """What all episodes share."""

    config: Config
    fleet: Fleet
    chat: Chat
    context_tokens: int
    teacher: Teacher | None = None

    def __post_init__(self) -> None:
        # More than the servers take at once, since an episode spends some of its time in its environment.
        usual = 4 * len(self.fleet.servers) * self.config.server.max_concurrent_requests
        self.in_flight = asyncio.Semaphore(self.config.rollout.max_episodes_in_flight or usual)
        self.parser = ResponseParser(self.chat, self.config.environment.tool_call_format)

    async def play(self, play: Play, recorder: "EpisodeRecorder") -> Episode:
        async with recorder.switch.whole_episode():
            await self._play_in_turn(play, recorder)
            if self.teacher and isinstance(recorder.sampling, RolloutConfig) and recorder.episode.is_scored:
                async with recorder.switch.abortable():
                    await self.teacher.score(recorder.episode.trajectory, self.chat.end_ids)
        return recorder.episode

    async def _play_in_turn(self, play: Play, recorder: "EpisodeRecorder") -> None:
        async with recorder.switch.abortable():
            await self.in_flight.acquire()
        try:
            await play(recorder)
        except (EpisodeFailed, InputError) as error:
            recorder.episode.error = shortened(str(error))
        finally:
            self.in_flight.release()


@dataclass
class Sampled:
    """A turn that is not trained until it is recorded."""

    response: SampledResponse
    generation: Generation
    continues: bool
    filled_the_context: bool

    def with_calls(self, calls: list[ToolCall]) -> "Sampled":
        return replace(self, response=replace(self.response, tool_calls=calls))


class EpisodeRecorder:
    def __init__(
        self, player: Player, group: str, seed: int, affinity: Affinity, sampling: RolloutConfig | EvalConfig
    ) -> None:
        self.player = player
        self.config = player.config
        self.chat = player.chat
        self.group = group
        self.seed = seed
        self.affinity = affinity
        self.sampling = sampling
        self.switch = AbortSwitch()
        self.start_over()

    def start_over(self) -> None:
        self.episode = Episode(Trajectory(self.group))
        self.tokens = Recorder(self.episode.trajectory)
        self.turns = self.episode.trajectory.turns

    def room(self, conversation: Conversation) -> int:
        return self.player.context_tokens - len(conversation.tokens)

    async def sample(
        self, conversation: Conversation, number: int, stops: Stops | None = None, most_tokens: int | None = None
    ) -> Sampled:
        """`number` tells the episode's turns apart, for their seeds. There must be room."""
        sampling = self.sampling
        room = self.room(conversation)
        limit = sampling.max_new_tokens or self.config.rollout.max_new_tokens
        limit = min(limit, most_tokens or limit)

        async def generate(so_far: list[int], tokens: int) -> Generation:
            parameters = {
                "max_new_tokens": tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "stop_token_ids": self.chat.stop_ids,
                "sampling_seed": derive_seed(self.seed, number, len(so_far))
                if so_far
                else derive_seed(self.seed, number),
            }
            prompt = conversation.tokens + so_far if so_far else conversation.tokens
            return await self.player.fleet.generate(
                prompt, parameters, self.affinity, isinstance(sampling, RolloutConfig)
            )

        stops = stops or Stops()
        stops = replace(stops, anywhere=[*self.config.rollout.stop_strings, *stops.anywhere])
        async with self.switch.abortable():
            generation, stop = await generate_until(generate, self.chat, stops, min(limit, room))
        response = conversation.response(generation.tokens.tolist(), generation.truncated, generation.texts)
        response = replace(response, stop_string=stop)
        return Sampled(response, generation, conversation.continues, generation.truncated and room < limit)

    def text_to_parse(self, sampled: Sampled) -> str:
        """With its special tokens, but without the one that ended it."""
        tokens = sampled.response.tokens
        is_closed = (
            tokens[-1] in self.chat.stop_ids and self.chat.decode(tokens[-1:], special=True) in self.chat.special
        )
        return self.chat.decode(tokens[:-1] if is_closed else tokens, special=True)

    def record(self, sampled: Sampled) -> Turn:
        """Its reward is 0 until it is given one."""
        episode = self.episode
        response = sampled.response
        generation = sampled.generation
        episode.rerendered_turns += bool(self.turns) and not sampled.continues
        seen = np.array(response.prompt_tokens, dtype=np.int32)
        turn = self.tokens.record(seen, generation.tokens, generation.columns, 0.0, generation.input_columns)
        turn.version = generation.version
        turn.truncated = generation.truncated
        episode.response = response.text
        episode.first_server = episode.first_server or generation.server
        episode.conclusion = response.conclusion
        episode.last_response = response if self.config.reward.group_fn else None
        episode.context_full = sampled.filled_the_context
        episode.tool_calls += len(response.tool_calls)
        episode.bad_tool_calls += sum(call.error is not None for call in response.tool_calls)
        return turn

    def run_out_of_context(self) -> None:
        """The episode would go on, but its next prompt leaves no room."""
        self.episode.context_full = self.turns[-1].truncated = True
