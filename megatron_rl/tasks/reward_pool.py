"""Runs a reward function in worker processes that can be killed. As a program, this is one worker."""

import asyncio
import time
import traceback

from megatron_rl.config.schema import RewardConfig
from megatron_rl.errors import RunError
from megatron_rl.tasks.environment import Messages, Outcome, Problem, Response
from megatron_rl.tasks.rewards import RewardCall, RewardFunction
from megatron_rl.workers import Worker, WorkerDied, serve

KILL_GRACE_SECONDS = 2


class _Seat:
    """One worker, which is replaced when it has died."""

    def __init__(self, settings: RewardConfig) -> None:
        self.settings, self.last_reply = settings, 0.0
        self.worker: Worker | None = None

    async def ready(self) -> tuple[Worker, bool]:
        """Also whether the function is async. Importing it does not count against the timeout."""
        if self.worker is None or not self.worker.alive:
            self.worker = Worker("megatron_rl.tasks.reward_pool", "the reward's worker")
            self.loaded = asyncio.wrap_future(self.worker.call("load", self.settings))
        return self.worker, await asyncio.shield(self.loaded)

    async def score(self, call: RewardCall) -> Outcome:
        worker, limit = (await self.ready())[0], self.settings.timeout_seconds
        reply, started = asyncio.wrap_future(worker.call("score", call)), time.monotonic()
        # An async function that blocks makes calls queue, so only a worker that answers none is stuck.
        while not reply.done():
            if (left := max(started, self.last_reply) + limit + KILL_GRACE_SECONDS - time.monotonic()) <= 0:
                reply.cancel()
                worker.kill()
                raise WorkerDied(f"the reward passed reward.timeout_seconds ({limit:g}); its worker was killed")
            await asyncio.wait([reply], timeout=left)
        self.last_reply = time.monotonic()
        return reply.result()


class RewardPool:
    def __init__(self, settings: RewardConfig) -> None:
        self.settings, self.calls_per_worker = settings, 1
        self.seats, self.spare = [_Seat(settings) for _ in range(settings.workers)], _Seat(settings)
        self.free: asyncio.Queue[_Seat] = asyncio.Queue()
        self.spare_lock = asyncio.Lock()

    async def start(self) -> None:
        if all(is_async for _, is_async in await asyncio.gather(*(seat.ready() for seat in self.seats))):
            self.calls_per_worker = self.settings.async_calls_per_worker
        for seat in self.seats * self.calls_per_worker:
            self.free.put_nowait(seat)

    async def score(self, call: RewardCall) -> Outcome:
        seat = await self.free.get()
        try:
            return await seat.score(call)
        except WorkerDied:
            if self.calls_per_worker == 1:
                raise
        finally:
            self.free.put_nowait(seat)
        async with self.spare_lock:  # another call may have been the cause, so this one gets a worker to itself
            return await self.spare.score(call)

    def close(self) -> None:
        for seat in (*self.seats, self.spare):
            if seat.worker:
                seat.worker.kill()


class RewardEnvironment:
    """A single-turn reward is the simplest environment."""

    def __init__(self, problem: Problem, pool: RewardPool, answer_key: str | None) -> None:
        self.problem, self.pool, self.answer_key = problem, pool, answer_key

    async def start(self) -> str | Messages:
        return self.problem.prompt

    async def step(self, response: Response) -> Outcome:
        return await self.pool.score(RewardCall(self.problem, response, self.answer_key))


class _Service:
    async def load(self, settings: RewardConfig) -> bool:
        self.function, self.limit = RewardFunction(str(settings.fn), settings.args), settings.timeout_seconds
        return self.function.is_async

    async def score(self, call: RewardCall) -> Outcome:
        try:
            async with asyncio.timeout(self.limit) as timeout:
                return await self.function(call)
        except (Exception, SystemExit) as error:
            if timeout.expired():
                raise RunError(f"the reward passed reward.timeout_seconds ({self.limit:g})") from None
            raise RunError("".join(traceback.format_exception(error, limit=-3)).rstrip()) from None


if __name__ == "__main__":
    serve(_Service())
