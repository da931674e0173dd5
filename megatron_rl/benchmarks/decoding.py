"""A stand-in server that decodes at a modelled speed, and that can be paused and aborted as SGLang can."""

import asyncio
import contextlib
import json
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from megatron_rl.benchmarks.stand_in import StandIn
from megatron_rl.planning.decoding import DecodeSpeed


class LengthBook:
    """Gives each response its length. Prompts take the `groups` in the order in which they first arrive."""

    def __init__(self, groups: Iterator[list[int]]) -> None:
        self.groups = groups
        self.unused: dict[tuple[int, ...], list[int]] = {}  # by prompt
        self.final_sizes: dict[int, int] = {}  # with the prompt, by seed

    def tokens_left(self, body: dict[str, Any]) -> int:
        sampling = body["sampling_params"]
        tokens = body["input_ids"]
        if sampling.get("ignore_eos"):
            return int(sampling["max_new_tokens"])
        if (seed := sampling["sampling_seed"]) not in self.final_sizes:
            if not self.unused.get(prompt := tuple(tokens)):
                self.unused[prompt] = list(next(self.groups))
            self.final_sizes[seed] = len(tokens) + self.unused[prompt].pop(0)
        return self.final_sizes[seed] - len(tokens)


@dataclass(eq=False)
class Request:
    name: str
    prompt_tokens: int
    wanted: int
    done: float = 0.0
    spans: list[dict[str, Any]] = field(default_factory=list)
    finish: asyncio.Future[str] = field(default_factory=asyncio.Future)


class Decoding(StandIn):
    def __init__(self, speed: DecodeSpeed, book: LengthBook) -> None:
        super().__init__()
        self.speed = speed
        self.book = book
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.tokens_to_prefill = 0.0
        self.is_paused = False
        self.updated_at = time.monotonic()
        self.alarm: asyncio.TimerHandle | None = None

    async def handle(self, request: web.Request) -> web.Response:
        path = request.match_info["path"]
        if path == "generate":
            return web.Response(body=await self._answer(await request.json()))
        body = await request.json() if request.can_read_body else {}
        with self._changing():
            if path == "abort_request":
                self._abort(body.get("rid", ""))
            elif path in ("pause_generation", "continue_generation"):
                self.is_paused = path == "pause_generation"
                self.tokens_to_prefill = sum(each.prompt_tokens + each.done for each in self.running)
        return self.confirm(body)

    def _abort(self, prefix: str) -> None:
        for each in (*self.running, *self.waiting):
            if each.name.startswith(prefix):
                each.finish.set_result("abort")
        self.running = [each for each in self.running if not each.finish.done()]
        self.waiting = deque(each for each in self.waiting if not each.finish.done())

    async def _answer(self, body: dict[str, Any]) -> bytes:
        request = Request(body["rid"], len(body["input_ids"]), self.book.tokens_left(body))
        with self._changing():
            self.waiting.append(request)
        finish = await request.finish
        tokens = request.wanted if finish == "stop" else int(request.done)
        meta = json.dumps(
            {"finish_reason": {"type": finish}, "weight_versions": request.spans, "completion_tokens": tokens}
        )
        rows = ",".join([f"[-5.5,{body['sampling_params'].get('sampling_seed', 0) % 90},null]"] * tokens)
        return f'{{"meta_info":{meta[:-1]},"output_token_logprobs":[{rows}]}}}}'.encode()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._catch_up()
        yield
        self._catch_up()

    def _catch_up(self) -> None:
        """Does the work of the time that has passed, so that a late alarm makes the server no slower."""
        now = time.monotonic()
        left = now - self.updated_at
        self.updated_at = now
        if self.alarm:
            self.alarm.cancel()
        while not self.is_paused and (self.running or self.waiting):
            while self.waiting and len(self.running) < self.speed.slots:
                self.running.append(self.waiting.popleft())
                self.tokens_to_prefill += self.running[-1].prompt_tokens
            passes = min(each.wanted - each.done for each in self.running)
            cached = sum(each.prompt_tokens + each.done + passes / 2 for each in self.running)
            prefill_seconds = self.tokens_to_prefill * self.speed.for_each_token
            seconds = prefill_seconds + passes * self.speed.pass_seconds(len(self.running), cached)
            share = 1 if seconds <= left else left / seconds
            self._decode(share * passes)
            self.tokens_to_prefill *= 1 - share
            if share < 1:
                self.alarm = asyncio.get_running_loop().call_later(seconds - left, self._catch_up)
                return
            left -= seconds

    def _decode(self, passes: float) -> None:
        for each in self.running:
            if not each.spans or each.spans[-1]["version"] != self.version:
                each.spans.append({"version": self.version, "start": int(each.done)})
            each.done += passes
            if each.done > each.wanted - 1e-6:
                each.finish.set_result("stop")
        self.running = [each for each in self.running if not each.finish.done()]
