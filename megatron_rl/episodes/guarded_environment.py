"""Stands between an episode and a user's environment, so that no fault of that code costs more than the episode."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from megatron_rl.data.environment import Environment, Response
from megatron_rl.runtime.errors import RunError, last_frames

GRACE_SECONDS = 2  # for an environment to let its timeout through
CLOSE_SECONDS = 60


class EpisodeFailed(Exception):
    """The task's own code failed. It costs this episode, and is never taken for a reward."""


class GuardedEnvironment:
    def __init__(self, make: Callable[[], Environment], limit_seconds: float | None) -> None:
        self.make = make
        self.limit_seconds = limit_seconds
        self.seconds_spent = 0.0
        self.environment: Environment | None = None
        self.is_closing = False
        self.stuck = asyncio.get_running_loop().create_future()  # settled when a call ignores its timeout

    async def run(self, episode: Coroutine[Any, Any, None]) -> None:
        """Plays the episode and then closes the environment, all in one task, as clients such as MCP's need."""
        if self.limit_seconds is None:
            return await episode
        task = asyncio.create_task(self._then_close(episode))
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        try:
            await asyncio.wait([task, self.stuck], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the episode is aborted, and its environment must still be closed
            if not self.is_closing:
                task.cancel()
            await asyncio.wait([task], timeout=self._close_seconds + GRACE_SECONDS)
            raise
        if task.done():
            return task.result()
        task.cancel()  # nothing can stop that call, so it is left behind
        await asyncio.wait([asyncio.create_task(self._close_quietly())], timeout=self._close_seconds + GRACE_SECONDS)
        raise EpisodeFailed(f"{self._overdue}, and went on; no `except` in it may catch CancelledError")

    async def start(self) -> tuple[Any, Any]:
        """The first prompt, and the tools that the environment declares."""

        async def make_and_start() -> tuple[Any, Any]:
            self.environment = self.make()
            return await self.environment.start(), getattr(self.environment, "tool_schemas", None)

        return await self._call(make_and_start, self._seconds_left)

    async def step(self, response: Response) -> Any:
        environment = self.environment
        assert environment is not None
        return await self._call(lambda: environment.step(response), self._seconds_left)

    @property
    def _seconds_left(self) -> float | None:
        return None if self.limit_seconds is None else self.limit_seconds - self.seconds_spent

    @property
    def _close_seconds(self) -> float:
        return min(self.limit_seconds or CLOSE_SECONDS, CLOSE_SECONDS)

    @property
    def _overdue(self) -> str:
        return f"it passed environment.timeout_seconds ({self.limit_seconds:g})"

    async def _then_close(self, episode: Coroutine[Any, Any, None]) -> None:
        try:
            await episode
        except BaseException:
            await self._close_quietly()  # the first cause is the one to report
            raise
        await self._close()

    async def _close(self) -> None:
        close = getattr(self.environment, "close", None)
        self.environment = None
        self.is_closing = True

        async def call() -> None:
            if close and inspect.isawaitable(result := close()):
                await result

        await self._call(call, self._close_seconds)

    async def _close_quietly(self) -> None:
        with contextlib.suppress(EpisodeFailed):
            await self._close()

    async def _call(self, method: Callable[[], Awaitable[Any]], seconds: float | None) -> Any:
        started = time.monotonic()
        timeout = asyncio.timeout(seconds)
        task = asyncio.current_task()
        alarm = None if seconds is None else self.stuck.get_loop().call_later(seconds + GRACE_SECONDS, self._give_up)
        try:
            async with timeout:
                result = await method()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the episode is aborted; any other cancellation comes from the environment's own tasks
            cause = str(error) if isinstance(error, RunError) else last_frames(error)
            raise EpisodeFailed(self._overdue if timeout.expired() else cause) from None
        finally:
            self.seconds_spent += time.monotonic() - started
            if alarm:
                alarm.cancel()
        if timeout.expired():  # it has swallowed the timeout, and what it then returned is no grade
            raise EpisodeFailed(self._overdue)
        return result

    def _give_up(self) -> None:
        if not self.stuck.done():
            self.stuck.set_result(None)
