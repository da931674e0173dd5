"""One agent's calls: from a request to a sampled turn, which is recorded once its reply goes out."""

import asyncio
import hashlib
import time
from dataclasses import dataclass

from megatron_rl.data.environment import Messages
from megatron_rl.episodes.agents.chat_completions import ChatRequest, Completion, Refusal, read_request
from megatron_rl.episodes.agents.history import CallHistory, Context
from megatron_rl.episodes.recorder import EpisodeRecorder, Sampled
from megatron_rl.episodes.stop_strings import Stops
from megatron_rl.runtime.errors import InputError
from megatron_rl.servers.server import Idleness

MOST_ABANDONED = 8  # generations that go on without a client, in case it asks again
MOST_ATTEMPTS = 8  # for each of environment.max_turns, counting those that the client gave up on
LONGEST_TOKEN = 128  # in characters, by which a huge prompt is refused without tokenising it


@dataclass
class Answer:
    completion: Completion
    withheld: str  # the client's own stop string, if that ended it
    unrecorded: tuple[Sampled, Context] | None


@dataclass
class ModelCall:
    digest: bytes  # of the request's body
    work: asyncio.Task[Answer]
    clients: int = 0  # that wait for it now
    is_delivered: bool = False

    @property
    def is_abandoned(self) -> bool:
        return not self.clients and not self.is_delivered


class Session:
    def __init__(self, recorder: EpisodeRecorder) -> None:
        self.recorder = recorder
        self.parser = recorder.parser
        self.history = CallHistory(recorder.chat, recorder.spec.environment.history == "template")
        self.calls: list[ModelCall] = []
        self.started = 0
        # The agent's own time is when it waits for no generation, and the trainer does not have the servers' GPUs.
        self.own_time = Idleness(recorder.fleet.trainers_turns.read_seconds)
        self.last_refusal: Refusal | None = None  # unless a reply has followed it
        self.failure: Exception | None = None  # of sampling, which is no fault of the agent's
        self.is_open = True

    async def complete(self, data: bytes, is_retry: bool) -> tuple[ChatRequest, Completion]:
        """It is cancelled if the client hangs up. Send what it returns at once, for that now counts as delivered."""
        try:
            request = read_request(data, self.recorder.chat)
            digest = hashlib.sha256(data).digest()
            call = self._earlier_attempt(digest, is_retry)
            if call is None or call.is_abandoned:
                self._check_the_turn_limit(is_new=call is None)
            call = call or self._start(request, digest)
        except Refusal as refusal:
            self.last_refusal = refusal
            raise
        call.clients += 1
        try:
            with self.own_time:
                await asyncio.wait([call.work])  # which leaves it running if this is cancelled
        finally:
            call.clients -= 1
        if call.work.cancelled() or not self.is_open:
            raise Refusal("this episode has ended", code="episode_ended", status=401)
        if error := call.work.exception():
            raise self._failed(call, error)
        self._deliver(call, request.messages)
        return request, call.work.result().completion

    def close(self) -> None:
        self.is_open = False
        for call in self.calls:
            call.work.cancel()

    def _earlier_attempt(self, digest: bytes, is_retry: bool) -> ModelCall | None:
        """The same request is a new sample, unless its client has hung up on the last or says that it retries."""
        same = [call for call in self.calls if call.digest == digest]
        return next((call for call in same if call.is_abandoned), same[-1] if same and is_retry else None)

    def _check_the_turn_limit(self, is_new: bool) -> None:
        most = self.recorder.spec.environment.max_turns
        made = sum(not call.is_abandoned for call in self.calls)
        if made >= most or (is_new and self.started >= MOST_ATTEMPTS * most):
            message = f"this episode has made all its {most} calls (environment.max_turns)"
            raise Refusal(message, code="max_turns_exceeded")

    def _start(self, request: ChatRequest, digest: bytes) -> ModelCall:
        abandoned = [call for call in self.calls if call.is_abandoned]
        for call in abandoned[:-MOST_ABANDONED]:
            call.work.cancel()
            self.calls.remove(call)
        self._check_the_tools(request)
        work = asyncio.create_task(self._answer(request, self._context(request), self.started))
        work.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.calls.append(ModelCall(digest, work))
        self.started += 1
        return self.calls[-1]

    def _check_the_tools(self, request: ChatRequest) -> None:
        if request.tools:
            try:
                self.parser.require_tools()
            except InputError as error:
                raise Refusal(str(error), "tools", "unsupported_parameter") from None
        if request.one_call_only and not self.parser.call_ending:
            why = "this model's calls have no ending at which it could be stopped"
            raise Refusal(f"parallel_tool_calls = false is not supported: {why}", "parallel_tool_calls")

    def _context(self, request: ChatRequest) -> Context:
        limit = self.recorder.context_tokens
        context = None
        if sum(len(message["content"]) for message in request.messages) <= LONGEST_TOKEN * limit:
            try:
                context = self.history.context_for(request.messages, request.tools)
            except (InputError, RecursionError) as error:
                raise Refusal(str(error), "messages") from None
        if context and context.conversation and self.recorder.room(context.conversation) > 0:
            return context
        tokens = len(context.conversation.tokens) if context and context.conversation else f"over {limit}"
        # Frameworks recognise this error by OpenAI's words for it.
        message = f"This model's maximum context length is {limit} tokens, and the messages take {tokens}."
        raise Refusal(message, "messages", "context_length_exceeded")

    async def _answer(self, request: ChatRequest, context: Context, number: int) -> Answer:
        recorder = self.recorder
        conversation = context.conversation
        assert conversation
        stops = Stops(request.stops, self.parser if request.one_call_only else None, conversation.is_in_reasoning)
        sampled = await recorder.sample(conversation, number, stops, request.most_tokens)
        response = sampled.response
        text = recorder.text_to_parse(sampled)
        stop = response.stop_string or ""
        withheld = stop if stop in request.stops and stop != self.parser.call_ending else ""  # as OpenAI does
        if stop:
            text = text.rpartition(stop)[0] + ("" if withheld else stop)
        tools = request.tools if request.may_call_tools else None
        parsed = self.parser.parse(text, conversation.is_in_reasoning, tools, (recorder.spec.seed, number))
        message = parsed.as_message()
        ending = "tool_calls" if "tool_calls" in message else "stop"
        reason = "length" if response.truncated else ending
        name = f"chatcmpl-{recorder.spec.seed:08x}-{number}"
        completion = Completion(name, int(time.time()), message, reason, len(conversation.tokens), len(response.tokens))
        return Answer(completion, withheld, (sampled.with_calls(parsed.calls), context))

    def _deliver(self, call: ModelCall, messages: Messages) -> None:
        answer = call.work.result()
        call.is_delivered = True
        self.last_refusal = None
        if answer.unrecorded:
            sampled, context = answer.unrecorded
            answer.unrecorded = None
            self.recorder.record(sampled)
            self.history.remember(context, sampled.response, answer.completion.message, answer.withheld)
            self.recorder.episode.transcript = [*messages, {"role": "assistant", "content": sampled.response.text}]

    def _failed(self, call: ModelCall, error: BaseException) -> Refusal:
        if call in self.calls:
            self.calls.remove(call)
        if isinstance(error, InputError):
            self.last_refusal = Refusal(str(error), "messages")
            return self.last_refusal
        self.failure = error if isinstance(error, Exception) else None
        return Refusal("the model's servers have failed, and the job stops", status=500)
