"""Runs agents in a process that can be killed, many at a time. As a program, this is that process."""

import asyncio
import inspect
import itertools
import logging
import os
from collections.abc import Callable
from typing import Any

from megatron_rl.config.schema import EnvironmentConfig
from megatron_rl.data.environment import Endpoint, Outcome, Problem
from megatron_rl.rewards.function import as_outcome
from megatron_rl.runtime.errors import InputError, RunError, last_frames
from megatron_rl.runtime.imports import import_object
from megatron_rl.runtime.workers import Worker, WorkerDied, outside_the_loop, serve

log = logging.getLogger("megatron_rl")
ANSWER_SECONDS = 10  # in which a worker that is not blocked confirms a cancellation


def agent_function(settings: EnvironmentConfig) -> Callable[..., Any]:
    function = import_object(str(settings.agent))
    try:
        inspect.signature(function).bind(Problem(""), Endpoint("", "", ""), **settings.args)
    except TypeError as error:
        raise InputError(f"{settings.agent}(problem, endpoint, **environment.args) cannot be called: {error}") from None
    return function


class AgentWorker:
    """It is started again when it has died."""

    def __init__(self, settings: EnvironmentConfig) -> None:
        self.settings = settings
        self.load = 0
        self.numbers = itertools.count()
        self.worker: Worker[AgentService] | None = None

    async def ready(self) -> Worker["AgentService"]:
        if self.worker is None or not self.worker.alive:
            self.worker = Worker(AgentService, "the agent's worker")
            self.loaded = asyncio.wrap_future(self.worker.call(AgentService.load, self.settings))
        worker = self.worker
        try:
            await asyncio.shield(self.loaded)
        except Exception:
            worker.kill()  # so that the next episode loads it afresh
            raise
        return worker

    async def run(self, problem: Problem, endpoint: Endpoint, take_own_seconds: Callable[[], float]) -> Outcome:
        """`take_own_seconds` gives the time since its last call in which the agent has waited for no generation."""
        self.load += 1
        try:
            worker = await self.ready()
            number = next(self.numbers)
            left = self.settings.timeout_seconds
            reply = asyncio.wrap_future(worker.call(AgentService.run, number, problem, endpoint))
            try:
                take_own_seconds()
                while not reply.done() and (left := left - take_own_seconds()) > 0:
                    await asyncio.wait([reply], timeout=max(left, 0.05))
                if reply.done():
                    return reply.result()
            finally:  # also when the episode is aborted
                cancelled = worker.call(AgentService.cancel, number) if reply.cancel() else None
            raise await self._overdue(worker, cancelled)
        finally:
            self.load -= 1

    def kill(self) -> None:
        if self.worker:
            self.worker.kill()

    async def _overdue(self, worker: Worker["AgentService"], cancelled: Any) -> RunError:
        message = f"the agent passed environment.timeout_seconds ({self.settings.timeout_seconds:g})"
        try:
            await asyncio.wait_for(asyncio.wrap_future(cancelled), min(self.settings.timeout_seconds, ANSWER_SECONDS))
        except TimeoutError:
            if worker.alive:
                log.warning("an agent blocks its worker's event loop; write one that blocks as a plain function")
            worker.kill()
            return WorkerDied(f"{message}, and blocked its worker")
        return RunError(message)


class AgentService:
    async def load(self, settings: EnvironmentConfig) -> None:
        for name in ("NO_PROXY", "no_proxy"):  # clients would send even a loopback request through a proxy
            known = os.environ.get(name) or os.environ.get(name.swapcase())
            os.environ[name] = ",".join(filter(None, [known, settings.host])) if known != "*" else known
        self.function = await outside_the_loop(lambda: agent_function(settings))
        self.settings = settings
        self.running: dict[int, asyncio.Task[Any] | None] = {}

    async def run(self, number: int, problem: Problem, endpoint: Endpoint) -> Outcome:
        self.running[number] = asyncio.current_task()
        arguments = self.settings.args
        try:
            if inspect.iscoroutinefunction(self.function):
                result = await self.function(problem, endpoint, **arguments)
            else:
                result = await asyncio.to_thread(self.function, problem, endpoint, **arguments)
            result = await result if inspect.isawaitable(result) else result
            return as_outcome(result, None)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise RunError(last_frames(error)) from None
        finally:
            del self.running[number]

    async def cancel(self, number: int) -> None:
        if task := self.running.get(number):
            task.cancel()


if __name__ == "__main__":
    serve(AgentService())
