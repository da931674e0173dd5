"""Spreads generation over the servers, and retries what a failed one loses."""

import asyncio
import contextlib
import math
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from megatron_rl.config.schema import Config
from megatron_rl.data.batch import GapSamples
from megatron_rl.data.sequence import Sequence
from megatron_rl.data.values import token_ids
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.threads import RunningTasks
from megatron_rl.servers.claims import Claim
from megatron_rl.servers.client import POLL_SECONDS, Client, ServerBusy, ServerDown, new_session
from megatron_rl.servers.launch.keeper import Target
from megatron_rl.servers.replies import Aborted, BadReply, Generation, Reply, read_reply, read_scores
from megatron_rl.servers.server import Server
from megatron_rl.servers.supervisor import Check, OutOfRestarts, Supervisor

MAX_ATTEMPTS = 8
PROBE_TOKENS = 32


@dataclass
class Affinity:
    """Shared by the requests of one group, which then meet in one prefix cache."""

    server: Server | None = None
    number: int = 0  # picks one of the server's caches, where data-parallel attention gives it several


class Fleet:
    def __init__(
        self,
        config: Config,
        targets: list[Target],
        admin_key: str,
        model: Architecture,
        check_teacher: Check | None = None,
    ) -> None:
        """With `check_teacher`, servers keep the weights that they have, and must pass it whenever they come up."""
        self.config = config
        self.model = model
        self.is_teacher = check_teacher is not None
        self.session = new_session()
        self.servers: list[Server] = []
        role = "teacher" if self.is_teacher else "server"
        for index, target in enumerate(targets):
            launch = None if isinstance(target, str) else target
            url = target if isinstance(target, str) else ""  # a launch gets one each time that it starts
            client = Client(url or f"{role} {index}", url, self.session, admin_key)
            self.servers.append(Server(client, launch, config.server.max_concurrent_requests, self._on_state_change))
        is_shared = not self.is_teacher and any(isinstance(target, str) for target in targets)
        self.claim = Claim(Path(config.run.dir, "logs") if is_shared else None)
        # It grows as servers first come up, or the early ones would get the requests of those that come late.
        self.admission = asyncio.Semaphore(0)
        self.admitted = 0
        self.serving = asyncio.Event()
        self.context_tokens = 0
        self.read: Callable[[Reply], Awaitable[Generation]] = self._read_here
        self.groups_sent: Counter[str] = Counter()
        self.aborts = RunningTasks()
        self.may_start = asyncio.Event()  # it is cleared while the trainer has the GPUs of colocated servers
        self.may_start.set()
        self.supervisors = [
            asyncio.create_task(Supervisor(server, config, self.may_start, self.claim, check_teacher).run())
            for server in self.servers
        ]

    def version_name(self, version: int) -> str:
        return f"{self.claim.label}-{version}"

    async def started(self) -> dict[str, str]:
        """Returns once a server is up and no other is worth waiting for, with the reason for each that is missing."""
        arrived = 0
        give_up_at = math.inf
        while awaited := [s for s in self.servers if not s.incarnation and not s.start_failure]:
            if self._arrived() > arrived:
                arrived = self._arrived()
                give_up_at = time.monotonic() + self.config.server.late_seconds
            # One of our own is either loading or has failed. Of an attached one, only time can tell.
            if time.monotonic() > give_up_at and not any(server.launch for server in awaited):
                break
            await self._pause()
        missing = {
            s.name: str(s.start_failure or f"{s.name} does not answer") for s in self.servers if not s.incarnation
        }
        if len(missing) == len(self.servers):
            raise RunError(next(iter(missing.values())))
        for name, reason in missing.items():
            log.warning(f"beginning without {name}, which is taken in if it comes up: {reason}")
        self.context_tokens = min(server.context_tokens for server in self.servers if server.incarnation)
        return missing

    def take_idle_seconds(self) -> float:
        """The mean time that a server has had no generation to work on, since the last call."""
        return fmean(server.idleness.take_seconds() for server in self.servers)

    async def finish_aborts(self) -> None:
        """Waits until the servers have been told of every generation that was cancelled."""
        await asyncio.gather(*self.aborts)

    async def wait_for_any(self) -> None:
        deadline = time.monotonic() + self.config.server.start_timeout_seconds
        while all(server.state == "down" for server in self.servers):
            if time.monotonic() > deadline:
                raise RunError("every server is down, and none came back within server.start_timeout_seconds")
            await self._pause()

    @property
    def needs_weights(self) -> bool:
        """Whether a server has come back, or has given its memory to the trainer."""
        return any(server.state == "stale" for server in self.servers) or not self.may_start.is_set()

    async def watch(self, work: asyncio.Task[Any]) -> None:
        """Returns when `work` is done or the fleet `needs_weights`, and raises once no server is left to do it."""
        while not work.done() and not self.needs_weights:
            await self.wait_for_any()
            await self._pause(work)

    async def probe(self, prompts: dict[str, np.ndarray]) -> GapSamples:
        """A few tokens from each named server that is up, under its current weights. They pass the job's queue."""
        samples = {}

        async def ask(server: Server, prompt: np.ndarray) -> None:
            length = min(PROBE_TOKENS, self.context_tokens - len(prompt))
            sampling = {"max_new_tokens": length, "temperature": self.config.rollout.temperature, "ignore_eos": True}
            with contextlib.suppress(ServerDown, ServerBusy):
                reply = await self._generate_on(server, prompt.tolist(), sampling, True, Affinity())
                sample = Sequence.of_one_turn(prompt, reply.tokens, **reply.columns)
                sample.input_columns = reply.input_columns
                samples[server.name] = [sample]

        while self.needs_weights:  # or a server that has just come back would go unchecked
            await asyncio.sleep(POLL_SECONDS / 10)
        await asyncio.gather(*(ask(server, prompts[server.name]) for server in self._ready() if server.name in prompts))
        return samples

    async def generate(
        self, prompt: list[int], sampling: dict[str, Any], affinity: Affinity, for_training: bool = True
    ) -> Generation:
        """An evaluation passes `for_training=False`, which spares it the routes."""
        token_ids(prompt, "the prompt", self.model.vocab_size)  # one bad id would kill the server
        return await self._until_answered(
            affinity, lambda server: self._generate_on(server, prompt, sampling, for_training, affinity)
        )

    async def score(self, tokens: list[int], first: int, affinity: Affinity) -> np.ndarray:
        """The logprobs of the tokens from `first` on, at temperature 1."""
        # The server gives no logprob for the position that it starts from.
        body = {"input_ids": tokens, "return_logprob": True, "logprob_start_len": first - 1}

        async def ask(server: Server) -> np.ndarray:
            with self._judging_the_reply(server):
                data = await self._request(server, body | {"sampling_params": {"max_new_tokens": 0}})
                return read_scores(data, tokens[first:], self.model.vocab_size)

        work = asyncio.create_task(self._until_answered(affinity, ask))
        try:
            await self.watch(work)
            return await work
        finally:
            work.cancel()

    async def _until_answered[T](self, affinity: Affinity, ask: Callable[[Server], Awaitable[T]]) -> T:
        async with self.admission:
            for attempt in range(MAX_ATTEMPTS):
                server = await self._choose(affinity)
                server.load += 1
                try:
                    async with server.slots:
                        while server.paused and server.state == "ready":
                            await asyncio.sleep(POLL_SECONDS / 10)
                        if server.state != "ready":
                            raise ServerDown(f"{server.name} went down")
                        return await ask(server)
                except (ServerDown, ServerBusy) as error:
                    last_problem = error
                    if isinstance(error, ServerBusy):
                        affinity.server = None
                        await asyncio.sleep(2**attempt)
                finally:
                    server.load -= 1
        raise RunError(f"a request failed {MAX_ATTEMPTS} times, the last because {last_problem}")

    async def close(self) -> None:
        for supervisor in self.supervisors:
            supervisor.cancel()
        await asyncio.gather(*self.supervisors, return_exceptions=True)  # each stops its server
        await self.claim.give_up([server.client for server in self.servers if server.state != "down"])
        await self.session.close()

    async def _generate_on(
        self, server: Server, prompt: list[int], sampling: dict[str, Any], for_training: bool, affinity: Affinity
    ) -> Generation:
        expected = server.version
        adapters = server.adapters[-1:]
        body: dict[str, Any] = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        if self.config.rollout.keep_cache:  # new requests must not match prefixes cached under older weights
            body["extra_key"] = self.version_name(expected)
        wants_routes = for_training and self.config.algorithm.replay_routes
        if wants_routes:
            body["return_routed_experts"] = True
        if server.attention_replicas > 1:
            body["routed_dp_rank"] = affinity.number % server.attention_replicas
        if adapters:  # without it the server would sample the frozen model
            body["lora_path"] = adapters[0]
        with self._judging_the_reply(server):
            data = await self._request(server, body)
            routed = len(prompt) if wants_routes else None
            return await self.read(Reply(data, server.name, self.claim.label, expected, routed, bool(adapters)))

    @contextlib.contextmanager
    def _judging_the_reply(self, server: Server) -> Iterator[None]:
        incarnation = server.incarnation
        try:
            yield
        except Aborted as error:
            raise ServerDown(str(error)) from None
        except BadReply as error:
            if server.incarnation == incarnation:
                server.fail(str(error))
            raise ServerDown(f"{server.name}: {error}") from None

    async def _request(self, server: Server, body: dict[str, Any]) -> bytes:
        request_id = secrets.token_hex(16)
        try:
            with server.idleness:
                return await server.call("generate", body | {"rid": request_id})
        except asyncio.CancelledError:  # SGLang would go on for some seconds before it noticed the closed connection
            self.aborts.start(self._abort(server, request_id))
            raise

    async def _abort(self, server: Server, request_id: str) -> None:
        with contextlib.suppress(RuntimeError):  # the server, or the whole job, may have ended
            await server.client.request("abort_request", {"rid": request_id}, 10)

    async def _read_here(self, reply: Reply) -> Generation:
        return read_reply(reply, self.model)

    def _on_state_change(self) -> None:
        for server in self.servers:
            if self.is_teacher and server.state == "stale":  # it is never synced
                server.state = "ready"
        slots = self.config.server.max_concurrent_requests * self._arrived()
        for _ in range(self.admitted, slots):
            self.admission.release()
        self.admitted = slots
        if self._ready():
            self.serving.set()
        else:
            self.serving.clear()

    def _arrived(self) -> int:
        return sum(server.incarnation > 0 for server in self.servers)

    def _ready(self) -> list[Server]:
        return [server for server in self.servers if server.state == "ready"]

    async def _choose(self, affinity: Affinity) -> Server:
        while affinity.server is None or affinity.server.state != "ready":
            await self.serving.wait()
            affinity.server = min(self._ready(), key=lambda server: server.load, default=None)
            if affinity.server:
                affinity.number = self.groups_sent[affinity.server.name]
                self.groups_sent[affinity.server.name] += 1
        return affinity.server

    async def _pause(self, *work: asyncio.Task[Any]) -> None:
        await asyncio.wait([*self.supervisors, *work], timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        for supervisor in [supervisor for supervisor in self.supervisors if supervisor.done()]:
            is_wrong_at_launch = not self.context_tokens and not isinstance(supervisor.exception(), OutOfRestarts)
            if len(self.supervisors) == 1 or is_wrong_at_launch:
                supervisor.result()
            log.warning(f"going on with one server fewer: {supervisor.exception()}")
            self.supervisors.remove(supervisor)
