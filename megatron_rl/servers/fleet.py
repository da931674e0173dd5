"""Spreads generation over the servers, and retries what a failed one loses."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_rl.config.schema import Config
from megatron_rl.data.batch import GapSamples
from megatron_rl.data.routes import ROUTES
from megatron_rl.data.sequence import Sequence
from megatron_rl.data.values import token_ids
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.errors import InputError, RunError, excerpt
from megatron_rl.servers.client import Client, ServerBusy, ServerDown, new_session
from megatron_rl.servers.route_replies import read_routes
from megatron_rl.servers.server import POLL_SECONDS, Server
from megatron_rl.servers.server_process import ServerLaunch
from megatron_rl.servers.supervisor import Supervisor

log = logging.getLogger("megatron_rl")
MAX_ATTEMPTS = 8
PROBE_TOKENS = 32


class NeedsWeights(RunError):
    """A server has come back, or has given its memory to the trainer. Sync the weights, then ask again."""


@dataclass
class Generation:
    tokens: np.ndarray
    columns: dict[str, np.ndarray]  # one value for each token
    truncated: bool
    version: int  # of the oldest weights that produced a token
    server: str
    input_columns: dict[str, np.ndarray] = field(default_factory=dict)  # for the prompt and all tokens but the last


@dataclass
class Affinity:
    """Shared by the requests of one group, which then meet in one prefix cache."""

    server: Server | None = None


class Fleet:
    def __init__(self, config: Config, targets: list[str | ServerLaunch], admin_key: str, model: Architecture) -> None:
        self.config, self.model = config, model
        self.session = new_session()
        self.servers: list[Server] = []
        for index, target in enumerate(targets):
            name, url, launch = (target, target, None) if isinstance(target, str) else (f"server {index}", "", target)
            client = Client(name, url, self.session, admin_key)
            self.servers.append(Server(client, launch, config.server.max_concurrent_requests, self._on_state_change))
        self.label = secrets.token_hex(4)  # tells this launch's weight versions from any other's
        self.admission = asyncio.Semaphore(len(targets) * config.server.max_concurrent_requests)
        self.serving = asyncio.Event()
        self.context_tokens = 0
        self.unfinished_side_work: asyncio.Task[Any] | None = None
        self.supervisors = [asyncio.create_task(Supervisor(server, config).run()) for server in self.servers]

    def version_name(self, version: int) -> str:
        return f"{self.label}-{version}"

    async def started(self) -> None:
        while any(server.incarnation == 0 for server in self.servers):
            await self._pause()
        self.context_tokens = min(server.context_tokens for server in self.servers)

    async def wait_for_any(self) -> None:
        deadline = time.monotonic() + self.config.server.start_timeout_seconds
        while all(server.state == "down" for server in self.servers):
            if time.monotonic() > deadline:
                raise RunError("every server is down, and none came back within server.start_timeout_seconds")
            await self._pause()

    async def result_of[T](self, work: asyncio.Task[T]) -> T:
        """Waits for `work`, which goes on even if this raises NeedsWeights."""
        while not work.done():
            await self.wait_for_any()
            self._require_current_weights()
            await self._pause(work)
        return work.result()

    async def side_work[T](self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Starts work and waits for it. After NeedsWeights, repeat the call: it waits for that work, not a new one."""
        self._require_current_weights()
        work = self.unfinished_side_work or asyncio.create_task(start())
        try:
            return await self.result_of(work)
        finally:
            self.unfinished_side_work = None if work.done() else work

    async def probe(self, prompts: dict[str, np.ndarray]) -> GapSamples:
        """A few tokens from each named server that is up, under its current weights. They pass the job's queue."""
        samples, temperature = {}, self.config.rollout.temperature

        async def ask(server: Server, prompt: np.ndarray) -> None:
            length = min(PROBE_TOKENS, self.context_tokens - len(prompt))
            sampling = {"max_new_tokens": length, "temperature": temperature, "ignore_eos": True}
            with contextlib.suppress(ServerDown, ServerBusy):
                reply = await self._generate_on(server, prompt.tolist(), sampling, for_training=True)
                sample = Sequence.of_one_turn(prompt, reply.tokens, **reply.columns)
                sample.input_columns = reply.input_columns
                samples[server.name] = [sample]

        await asyncio.gather(*(ask(server, prompts[server.name]) for server in self._ready() if server.name in prompts))
        return samples

    async def generate(
        self, prompt: list[int], sampling: dict[str, Any], affinity: Affinity, for_training: bool = True
    ) -> Generation:
        """An evaluation passes `for_training=False`, which spares it the routes."""
        token_ids(prompt, "the prompt", self.model.vocab_size)  # one bad id would kill the server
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
                        return await self._generate_on(server, prompt, sampling, for_training)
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
        await self.session.close()

    async def _generate_on(
        self, server: Server, prompt: list[int], sampling: dict[str, Any], for_training: bool
    ) -> Generation:
        expected = server.version
        body: dict[str, Any] = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        if self.config.rollout.keep_cache:  # new requests must not match prefixes cached under older weights
            body["extra_key"] = self.version_name(expected)
        if wants_routes := for_training and self.config.algorithm.replay_routes:
            body["return_routed_experts"] = True
        reply = await server.call("generate", body)
        try:
            generation = self._read_reply(reply["meta_info"], server)
            if generation.version < expected:
                raise InputError(f"it answered from other weights than version {self.version_name(expected)!r}")
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            problem = str(error) if isinstance(error, InputError) else f"its reply is not SGLang's: {excerpt(reply)}"
            server.fail(problem)
            raise ServerDown(f"{server.name}: {problem}") from None
        if wants_routes:
            positions = len(prompt) + len(generation.tokens) - 1
            generation.input_columns[ROUTES] = read_routes(reply["meta_info"], positions, self.model, server.name)
        return generation

    def _read_reply(self, meta: dict[str, Any], server: Server) -> Generation:
        rows, finish = meta.get("output_token_logprobs"), meta["finish_reason"]["type"]
        if finish not in ("stop", "length") or not rows:
            raise ServerDown(f"{server.name} aborted it")
        names = [span["version"] for span in meta.get("weight_versions") or []] or [meta.get("weight_version")]
        versions = [self._version_named(str(name)) for name in names]
        logprobs = np.array([row[0] for row in rows], dtype=np.float32)
        if not np.isfinite(logprobs).all():
            raise InputError("its logprobs are not finite")
        tokens = token_ids([row[1] for row in rows], "its reply", self.model.vocab_size)
        return Generation(tokens, {"sampler_logprobs": logprobs}, finish == "length", min(versions), server.name)

    def _version_named(self, name: str) -> int:
        """Gives -1 for weights that are not this launch's."""
        label, _, version = name.rpartition("-")
        return int(version) if label == self.label else -1

    def _on_state_change(self) -> None:
        if self._ready():
            self.serving.set()
        else:
            self.serving.clear()

    def _require_current_weights(self) -> None:
        if stale := [server.name for server in self.servers if server.state == "stale"]:
            raise NeedsWeights(f"{', '.join(stale)} must be synced")

    def _ready(self) -> list[Server]:
        return [server for server in self.servers if server.state == "ready"]

    async def _choose(self, affinity: Affinity) -> Server:
        while affinity.server is None or affinity.server.state != "ready":
            await self.serving.wait()
            affinity.server = min(self._ready(), key=lambda server: server.load, default=None)
        return affinity.server

    async def _pause(self, *work: asyncio.Task[Any]) -> None:
        await asyncio.wait([*self.supervisors, *work], timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        for supervisor in [supervisor for supervisor in self.supervisors if supervisor.done()]:
            if len(self.supervisors) == 1 or any(server.incarnation == 0 for server in self.servers):
                supervisor.result()
            log.warning(f"going on with one server fewer: {supervisor.exception()}")
            self.supervisors.remove(supervisor)
