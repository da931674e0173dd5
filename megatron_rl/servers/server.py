"""One SGLang server as the rollout process sees it: its HTTP interface, its state and its supervision."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import aiohttp

from megatron_rl.config.schema import Config
from megatron_rl.runtime.errors import RunError, excerpt
from megatron_rl.servers.server_environment import ADMIN_KEY_VARIABLE
from megatron_rl.servers.server_log import explain_log
from megatron_rl.servers.server_process import ServerLaunch, ServerProcess, reported_nccl

log = logging.getLogger("megatron_rl")
POLL_SECONDS = 0.25
TOKENS_IN_PATIENCE = 512  # the fewest that a response grows by in twice server.hang_seconds


class ServerDown(RunError):
    """The server did not answer, or is no longer to be trusted."""


class NotSGLang(ServerDown):
    """Something else answers at the server's address."""


class ServerRefused(RunError):
    """The server is alive and said no."""


class ServerBusy(ServerRefused):
    """Its queue is full."""


class Server:
    def __init__(
        self,
        name: str,
        target: str | ServerLaunch,
        config: Config,
        session: aiohttp.ClientSession,
        admin_key: str,
        on_change: Callable[[], None],
    ) -> None:
        """`target` is a URL to attach to, or how to start a server of our own."""
        self.name, self.settings, self.session, self.admin_key = name, config.server, session, admin_key
        self.launch = target if isinstance(target, ServerLaunch) else None
        self.url = target.rstrip("/") if isinstance(target, str) else ""
        self.process: ServerProcess | None = None
        self.nccl: str | None = None
        self.on_change = on_change
        self.state: Literal["down", "stale", "ready"] = "down"  # only a ready one has the current weights
        self.incarnation, self.tensor_size, self.context_tokens, self.version = 0, 1, 0, -1
        self.load, self.slots = 0, asyncio.Semaphore(config.server.max_concurrent_requests)
        self.requests: set[asyncio.Task[Any]] = set()
        self.paused, self.last_heard, self.last_generated = False, time.monotonic(), time.monotonic()
        self.longest_response = max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)

    async def call(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        """POSTs `body`, or GETs without one. Any failure but a refusal takes the server down."""
        incarnation = self.incarnation
        if self.state == "down":
            raise ServerDown(f"{self.name} is down")
        request = asyncio.create_task(self._request(path, body, timeout))
        self.requests.add(request)
        try:
            await asyncio.wait([request])
            if request.cancelled():
                raise ServerDown(f"{self.name} went down")
            # Parsed only now, and so one at a time: thousands of parsed replies keep the garbage collector busy.
            return self._parse(path, data) if (data := request.result()).startswith(b"{") else None
        except ServerDown as error:
            if incarnation == self.incarnation:
                self.fail(str(error))
            raise
        finally:
            self.requests.discard(request)
            request.cancel()

    def fail(self, reason: str) -> None:
        if self.state != "down":
            log.warning(f"{self.name} is down, and its requests will be sent again: {reason}")
            self.state = "down"
            for request in self.requests:
                request.cancel()
            self.on_change()

    async def supervise(self) -> None:
        """Keeps the server up. Raises only when that is hopeless."""
        for restarts in range(self.settings.max_restarts + 1 if self.launch else 2**62):
            if await self._come_up(first=restarts == 0):
                self.state, self.incarnation, self.paused = "stale", self.incarnation + 1, False
                self.last_generated = time.monotonic()
                if restarts:
                    log.info(f"{self.name} is back, and gets the current weights before any request")
                self.on_change()
                await self._watch()
            await self.stop()
            await asyncio.sleep(1)
        raise RunError(f"{self.name} failed more than server.max_restarts times{self._log_tail()}")

    async def stop(self) -> None:
        if self.process:
            with ThreadPoolExecutor(1) as own_thread:  # environments may have filled the shared ones
                await asyncio.wrap_future(own_thread.submit(self.process.stop))

    async def _come_up(self, first: bool) -> bool:
        if self.launch:
            self.process = ServerProcess(self.launch, self.admin_key)
            self.url = self.process.url
        deadline = time.monotonic() + self.settings.start_timeout_seconds
        patience = time.monotonic() + 20 if first and not self.launch else math.inf
        while time.monotonic() < deadline and (self.process is None or self.process.running):
            if time.monotonic() > patience:
                log.info(f"{self.name} does not answer yet; waiting for up to server.start_timeout_seconds")
                patience = math.inf
            try:
                return await self._greet()
            except ServerDown as error:
                if first and isinstance(error, NotSGLang):
                    raise RunError(f"{error}; check rollout.servers, and any proxy or login page before it") from None
            await asyncio.sleep(POLL_SECONDS)
        if first:
            alive = self.process is None or self.process.running
            what = "did not answer within server.start_timeout_seconds" if alive else "ended while starting"
            raise RunError(f"{self.name} {what}{self._log_tail()}")
        return False

    async def _greet(self) -> bool:
        if not self.launch:  # an earlier job, or a broken sync, may have left it paused
            await self._request("continue_generation", {}, 10)
            with contextlib.suppress(ServerRefused):
                await self._request("end_weight_update", {}, 10)
        try:
            await self._request("ready", None, 10)
        except NotSGLang:
            raise
        except ServerDown:  # after one failed health check it stays unready until another one succeeds
            await self._request("health_generate", None, 10)
        info = self._parse("server_info", await self._request("server_info", None, 30))
        if not {"tp_size", "max_req_input_len"} <= info.keys():
            raise NotSGLang(f"{self.name} answered /server_info without tp_size, unlike an SGLang server")
        self.tensor_size, self.context_tokens = info["tp_size"], info["max_req_input_len"]
        self.nccl = reported_nccl(info)
        return True

    async def _watch(self) -> None:
        hang_seconds = self.settings.hang_seconds
        while self.state != "down":
            await asyncio.sleep(POLL_SECONDS)
            if self.process and not self.process.running:
                self.fail("its process ended")
            elif self.paused or not self.requests:
                self.last_heard = self.last_generated = time.monotonic()
            elif time.monotonic() - self.last_heard > hang_seconds:
                try:
                    await self._request("health_generate", None, hang_seconds)
                except (ServerDown, ServerRefused):
                    if not self.paused and time.monotonic() - self.last_heard > hang_seconds:
                        self.fail("it hangs")
            if self.state != "down" and await self._has_lost_its_requests():
                self.fail("it passes its health checks, but leaves requests unanswered")

    async def _has_lost_its_requests(self) -> bool:
        """No generation has come back for long, and the server is not at work on any."""
        since, patience = self.last_generated, 2 * self.settings.hang_seconds
        if time.monotonic() - since < patience:
            return False
        try:
            (load, *_) = json.loads(await self._request("v1/loads", None, self.settings.hang_seconds))["loads"]
            if load["num_running_reqs"] or load["num_waiting_reqs"]:
                self.last_generated = time.monotonic()
        except (ServerDown, ServerRefused, ValueError, KeyError, TypeError):  # then only the clock can tell
            patience *= 1 + self.longest_response / TOKENS_IN_PATIENCE
        await asyncio.sleep(1)  # a reply may be on its way
        unanswered = bool(self.requests) and not self.paused and self.last_generated == since
        return unanswered and time.monotonic() - since > patience

    def _parse(self, path: str, data: bytes) -> dict[str, Any]:
        try:
            return dict(json.loads(data))
        except (ValueError, TypeError):
            raise NotSGLang(f"{self.name} answered /{path} with {excerpt(data)}, unlike an SGLang server") from None

    async def _request(self, path: str, body: dict[str, Any] | None, timeout: float | None) -> bytes:
        try:
            async with self.session.request(
                "GET" if body is None else "POST",
                f"{self.url}/{path}",
                json=body,
                headers={"Authorization": f"Bearer {self.admin_key}"} if self.admin_key else {},
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=30),
            ) as reply:
                status, data = reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerDown(f"/{path} failed with {type(error).__name__}") from None
        if status in (401, 403):
            raise RunError(
                f"{self.name} refused /{path} with {status}; "
                f"start it with an admin key, and give this job the same one in {ADMIN_KEY_VARIABLE}"
            )
        if status != 200:
            busy = path == "generate" and status in (429, 503)
            kind = ServerBusy if busy else ServerDown if status >= 500 else ServerRefused
            raise kind(f"{self.name} answered /{path} with {status}: {data[:500].decode(errors='replace')}")
        if data[:100].lstrip().startswith(b"<"):
            raise NotSGLang(f"{self.name} answered /{path} with a web page, unlike an SGLang server")
        self.last_heard = time.monotonic()
        if path == "generate":
            self.last_generated = self.last_heard
        return data

    def _log_tail(self) -> str:
        return f"; {explain_log(self.launch.log_file)}" if self.launch else ""
