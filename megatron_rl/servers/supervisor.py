"""Keeps servers up: starts them, notices when they end or hang, and starts them again."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from megatron_rl.config.schema import Config
from megatron_rl.config.server_flags import NO_PIPELINE, NO_REPLICAS, truncation_problem
from megatron_rl.models.families import read_config
from megatron_rl.models.hf.hub import model_folder
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.servers.claims import Claim, unload_left_adapters
from megatron_rl.servers.client import POLL_SECONDS, NotSGLang, ServerDown, ServerRefused
from megatron_rl.servers.launch.failure_log import explain_log
from megatron_rl.servers.launch.keeper import Launch, Process
from megatron_rl.servers.launch.process import LOADER, reported_nccl
from megatron_rl.servers.server import Server

TOKENS_IN_PATIENCE = 512  # the fewest that a response grows by in twice server.hang_seconds

type Check = Callable[[Server], Awaitable[None]]


class OutOfRestarts(RunError):
    """The job can go on without this server, if another is left."""


async def keep_running(
    launch: Launch,
    admin_key: str,
    watch: Callable[[Process], Awaitable[None]],
    one_life: Callable[[], contextlib.AbstractAsyncContextManager[None]] = contextlib.nullcontext,
) -> None:
    """Starts the server again whenever `watch` gives it up by returning, until server.max_restarts are used."""
    for restarts in range(launch.config.server.max_restarts + 1):
        if restarts:
            await asyncio.sleep(1)
        async with one_life():
            try:
                process = await launch.start(admin_key)
            except (OSError, RunError) as error:
                if not restarts:
                    raise
                log.warning(f"a server could not be started again: {error}")  # it has started before, so this may pass
                continue
            try:
                await watch(process)
            finally:
                await process.end()


class Supervisor:
    """Watches one of a job's servers, whose requests and pauses it knows."""

    def __init__(
        self, server: Server, config: Config, may_start: asyncio.Event, claim: Claim, check_teacher: Check | None = None
    ) -> None:
        self.server = server
        self.client = server.client
        self.name = server.name
        self.settings = config.server
        self.may_start = may_start
        self.claim = claim
        self.check_teacher = check_teacher
        self.replayed_top_k = config.replayed_top_k
        self.process: Process | None = None  # the latest
        self.longest_response = max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)

    async def run(self) -> None:
        """Ends only when it is cancelled, or with an error once the server is past hope."""
        if self.server.launch:
            await keep_running(self.server.launch, self.client.admin_key, self._watch_one_life, self._with_a_process)
            if not self.server.incarnation and self.server.start_failure:
                raise OutOfRestarts(str(self.server.start_failure))
            raise OutOfRestarts(f"{self.name} failed more than server.max_restarts times{self._log_tail()}")
        while True:  # whoever started it may start it again
            await self._watch_one_life(None)
            await asyncio.sleep(1)

    @contextlib.asynccontextmanager
    async def _with_a_process(self) -> AsyncIterator[None]:
        while not self.may_start.is_set():
            await self.may_start.wait()
        self.server.has_process = True
        try:
            yield
        finally:
            self.server.has_process = False

    async def _watch_one_life(self, process: Process | None) -> None:
        if process:
            self.process = process
            self.client.url = process.url
        if not await self._wait_until_up(process) or not await self._has_enough_context():
            return
        if self.check_teacher:
            await self.check_teacher(self.server)
        if self.server.incarnation or self.server.needed_context:
            weights = "" if self.check_teacher else ", and gets the current weights before any request"
            log.info(f"{self.name} is back{weights}")
        self.server.incarnation += 1
        self.client.last_generated = time.monotonic()
        self.server.become("stale")
        while self.server.state != "down":
            await asyncio.sleep(POLL_SECONDS)
            if process and not process.running:
                self.server.fail("its process ended")
            elif await self._hangs():
                self.server.fail("it hangs")
            elif await self._has_lost_its_requests():
                self.server.fail("it passes its health checks, but leaves requests unanswered")

    async def _wait_until_up(self, process: Process | None) -> bool:
        first = self.server.incarnation == 0 and not self.server.start_failure
        deadline = time.monotonic() + self.settings.start_timeout_seconds
        say_so_at = time.monotonic() + 20 if first and not process else math.inf
        while time.monotonic() < deadline and (process is None or process.running):
            if time.monotonic() > say_so_at:
                log.info(f"{self.name} does not answer yet")
                say_so_at = math.inf
            try:
                await self._greet()
                return True
            except ServerDown as error:
                if first and isinstance(error, NotSGLang):
                    raise RunError(f"{error}; check rollout.servers, and any proxy or login page before it") from None
            await asyncio.sleep(POLL_SECONDS)
        ended = process and not process.running
        what = "ended while starting" if ended else "did not answer within server.start_timeout_seconds"
        if first:
            self.server.start_failure = RunError(f"{self.name} {what}{self._log_tail()}")
        if not ended and self.server.launch and self.server.launch.colocated:  # each try would hold up every node
            raise OutOfRestarts(f"{self.name} {what}{self._log_tail()}")
        return False

    async def _has_enough_context(self) -> bool:
        """A server that comes late would refuse the longest requests, and that would end the run."""
        has = self.server.context_tokens
        needs = self.server.needed_context
        if has < needs:
            log.warning(f"{self.name} is left out: it takes {has} tokens of context, and the job uses {needs}")
            await asyncio.sleep(0 if self.server.launch else self.settings.hang_seconds)
        return has >= needs

    async def _greet(self) -> None:
        if not self.server.launch and not self.check_teacher:
            was_abandoned = await self.claim.take(self.client)
            # An earlier job or a broken sync may have paused it.
            await self.client.request("continue_generation", {}, 10)
            with contextlib.suppress(ServerRefused):
                await self.client.request("end_weight_update", {}, 10)
            if was_abandoned:
                await unload_left_adapters(self.client)
        try:
            await self.client.request("ready", None, 10)
        except NotSGLang:
            raise
        except ServerDown:  # after one failed health check it stays unready until another one succeeds
            await self.client.request("health_generate", None, 10)
        info = await self.client.get_json("server_info", 30)
        if not {"tp_size", "max_req_input_len"} <= info.keys():
            raise NotSGLang(f"{self.name} answered /server_info without tp_size, unlike an SGLang server")
        if info.get("pp_size", 1) > 1:
            raise RunError(f"{self.name} runs with --pp-size, which is not supported, {NO_PIPELINE}")
        if info.get("dp_size", 1) > 1 and not info.get("enable_dp_attention"):
            raise RunError(f"{self.name} runs with --dp-size, which is not supported, {NO_REPLICAS}")
        if info.get("quantization") and not self.check_teacher:
            raise RunError(f"{self.name} runs with --quantization, and so cannot take the trainer's weights; remove it")
        if self.replayed_top_k and not self.check_teacher:
            limits = (info.get("speculative_algorithm"), info.get("sampling_mask_max_tokens"))
            if problem := truncation_problem(self.replayed_top_k, *limits):
                raise RunError(f"{self.name}: {problem}")
        self.server.attention_replicas = info.get("attn_dp_size", 1)
        self.server.tensor_size = info["tp_size"]
        self.server.context_tokens = info["max_req_input_len"]
        takes_adapters = info.get("enable_lora") and self.server.attention_replicas == 1
        self.server.adapter_rank = (info.get("max_lora_rank") or 0) if takes_adapters else 0
        self.server.model_path = info.get("tokenizer_path") or info.get("model_path")
        self.server.nccl = reported_nccl(info)
        self.server.why_no_shards = _why_no_shards(info)
        self.server.watchdog_seconds = info.get("watchdog_timeout") or math.inf
        if not self.server.launch and not self.check_teacher and self.server.model_path:
            await asyncio.to_thread(self._require_the_jobs_precision, self.server.model_path)

    def _require_the_jobs_precision(self, model_path: str) -> None:
        """An FP8 server would take plain weights in silence. Only the folder that it started from says what it is."""
        try:
            is_in_fp8 = bool(read_config(model_folder(model_path)).get("quantization_config"))
        except InputError:  # it cannot be read here, and a job's proof and gap check remain
            return
        if is_in_fp8 != self.settings.in_fp8:
            raise RunError(
                f"{self.name} holds {'FP8' if is_in_fp8 else 'unquantised'} weights, but server.weights is "
                f"{self.settings.weights}; change that, or start the server with `megatron-rl serve` and this config"
            )

    async def _hangs(self) -> bool:
        """Whether it has been silent for long though it has requests, and fails a health check too."""
        hang_seconds = self.settings.hang_seconds
        if self.server.paused or not self.server.requests:  # it owes no answer, so its clocks start afresh
            self.client.last_heard = self.client.last_generated = time.monotonic()
        if time.monotonic() - self.client.last_heard <= hang_seconds:
            return False
        with contextlib.suppress(ServerDown, ServerRefused):
            await self.client.request("health_generate", None, hang_seconds)
        return not self.server.paused and time.monotonic() - self.client.last_heard > hang_seconds

    async def _has_lost_its_requests(self) -> bool:
        """Whether no generation has come back for long, and the server is not at work on any."""
        since = self.client.last_generated
        patience = 2 * self.settings.hang_seconds
        if self.server.state == "down" or time.monotonic() - since < patience:
            return False
        try:
            (first, *others) = json.loads(await self.client.request("v1/loads", None, patience / 2))["loads"]
            if any(load["num_running_reqs"] or load["num_waiting_reqs"] for load in (first, *others)):
                self.client.last_generated = time.monotonic()
        except (ServerDown, ServerRefused, ValueError, KeyError, TypeError):  # then only the clock can tell
            patience *= 1 + self.longest_response / TOKENS_IN_PATIENCE
        await asyncio.sleep(1)  # a reply may be on its way
        unanswered = bool(self.server.requests) and not self.server.paused and self.client.last_generated == since
        return unanswered and time.monotonic() - since > patience

    def _log_tail(self) -> str:
        return f"; {explain_log(self.process.log_file)}" if self.process else ""


def _why_no_shards(info: dict[str, Any]) -> str | None:
    if LOADER not in (info.get("custom_weight_loader") or []):
        return "runs without the loader for shards"
    if info.get("enable_eplb") or info.get("elastic_ep_backend"):  # a plan is made only once
        return "may move experts between its ranks"
    return None
