"""Runs a reward function in worker processes that can be killed. As a program, this is one worker."""

import asyncio
import functools
import inspect
import time
from typing import Any

from megatron_rl.config.schema import RewardConfig
from megatron_rl.data.environment import Messages, Outcome, Problem, Response
from megatron_rl.layout.workers import plain_reward_workers
from megatron_rl.rewards.function import MissingRewardKey, RewardCall, RewardFunction
from megatron_rl.rewards.group_function import GroupCall, GroupRewardFunction
from megatron_rl.runtime.errors import RunError, last_frames
from megatron_rl.runtime.workers import Worker, WorkerDied, outside_the_loop, serve

KILL_GRACE_SECONDS = 2
START_SECONDS = 30  # for a worker's own imports

type Call = RewardCall | GroupCall


class _Seat:
    """One worker, which is replaced when it has died."""

    def __init__(self, settings: RewardConfig, for_groups: bool) -> None:
        self.settings = settings
        self.for_groups = for_groups
        self.last_reply = 0.0
        self.worker: Worker[RewardService] | None = None

    async def ready(self) -> tuple[Worker["RewardService"], bool]:
        """Also whether the function is async. Importing it has a time limit of its own."""
        if self.worker is None or not self.worker.alive:
            self.worker = Worker(RewardService, "the reward's worker")
            self.loaded = asyncio.wrap_future(self.worker.call(RewardService.load, self.settings, self.for_groups))
        worker = self.worker
        limit = self.settings.import_seconds + KILL_GRACE_SECONDS + START_SECONDS
        try:
            return worker, await asyncio.wait_for(asyncio.shield(self.loaded), limit)
        except TimeoutError:  # it is stuck where no signal reaches it
            worker.kill()
            raise WorkerDied(f"importing {self.settings.fn} has not ended after {limit:g} s") from None

    async def score(self, call: Call) -> list[Outcome]:
        worker = (await self.ready())[0]
        limit = self.settings.timeout_seconds
        reply = asyncio.wrap_future(worker.call(RewardService.score, call))
        started = time.monotonic()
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
    def __init__(self, settings: RewardConfig, episodes_per_step: int = 0, for_groups: bool = False) -> None:
        """With `for_groups` it runs `reward.group_fn`."""
        self.settings = settings
        self.episodes_per_step = episodes_per_step
        self.calls_per_worker = 1
        self.new_seat = functools.partial(_Seat, settings, for_groups)
        self.seats, self.spare = [self.new_seat() for _ in range(settings.workers or 2)], self.new_seat()
        self.free: asyncio.Queue[_Seat] = asyncio.Queue()
        self.spare_lock = asyncio.Lock()

    async def start(self) -> None:
        if all(is_async for _, is_async in await asyncio.gather(*(seat.ready() for seat in self.seats))):
            self.calls_per_worker = self.settings.async_calls_per_worker
        elif self.settings.workers is None:  # more calls at once would not help one that waits for a service
            self.seats += [self.new_seat() for _ in range(plain_reward_workers(self.episodes_per_step) - 2)]
            await asyncio.gather(*(seat.ready() for seat in self.seats))
        for seat in self.seats * self.calls_per_worker:
            self.free.put_nowait(seat)

    async def score(self, call: RewardCall) -> Outcome:
        return (await self.score_each(call))[0]

    async def score_each(self, call: Call) -> list[Outcome]:
        # If the episode is aborted, the worker still has this call, and must not get the next one's clock started.
        scoring = asyncio.create_task(self._score_on(await self.free.get(), call))
        scoring.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(scoring)

    async def _score_on(self, seat: _Seat, call: Call) -> list[Outcome]:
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

    def __init__(self, problem: Problem, pool: RewardPool | None, answer_key: str | None) -> None:
        """Without a pool the reward is 0, until `reward.group_fn` has seen the group."""
        self.problem = problem
        self.pool = pool
        self.answer_key = answer_key

    async def start(self) -> str | Messages:
        return self.problem.prompt

    async def step(self, response: Response) -> Outcome:
        return await self.pool.score(RewardCall(self.problem, response, self.answer_key)) if self.pool else Outcome(0.0)


class RewardService:
    async def load(self, settings: RewardConfig, for_groups: bool) -> bool:
        kind = GroupRewardFunction if for_groups else RewardFunction
        self.function = await outside_the_loop(lambda: kind(settings))
        self.limit = settings.timeout_seconds
        return self.function.is_async

    async def score(self, call: Any) -> list[Outcome]:
        timeout = asyncio.timeout(self.limit)
        overdue = RunError(f"the reward passed reward.timeout_seconds ({self.limit:g})")
        try:
            result = await outside_the_loop(lambda: self.function.invoke(call))
            if inspect.isawaitable(result):
                async with timeout:
                    result = await result
            outcomes = self.function.outcomes(result, call)
        except MissingRewardKey:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # nothing here cancels a call but its timeout
            raise overdue if timeout.expired() else RunError(last_frames(error)) from None
        if timeout.expired():  # the function has swallowed it, and what it then returned is no grade
            raise overdue
        return outcomes


if __name__ == "__main__":
    serve(RewardService())
