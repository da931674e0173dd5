"""Runs a reward function in worker processes that can be killed. As a program, this is one worker."""

import asyncio
import traceback

from megatron_rl.config.schema import RewardConfig
from megatron_rl.errors import RunError
from megatron_rl.tasks.environment import Messages, Outcome, Problem, Response
from megatron_rl.tasks.rewards import RewardCall, RewardFunction
from megatron_rl.workers import Worker, serve

KILL_GRACE_SECONDS = 2


class RewardPool:
    def __init__(self, settings: RewardConfig) -> None:
        self.settings = settings
        self.workers = [self._spawn() for _ in range(settings.workers)]
        self.free: asyncio.Queue[int] = asyncio.Queue()

    async def start(self) -> None:
        is_async = all([await loaded for _, loaded in self.workers])
        for _ in range(self.settings.async_calls_per_worker if is_async else 1):
            for index in range(len(self.workers)):
                self.free.put_nowait(index)

    async def score(self, call: RewardCall) -> Outcome:
        index = await self.free.get()
        try:
            if not self.workers[index][0].alive:
                self.workers[index] = self._spawn()
            worker, loaded = self.workers[index]
            await asyncio.shield(loaded)  # importing does not count against the timeout
            limit = self.settings.timeout_seconds
            try:
                return await asyncio.wait_for(
                    asyncio.wrap_future(worker.call("score", call)), limit + KILL_GRACE_SECONDS
                )
            except TimeoutError:
                worker.kill()
                raise RunError(f"the reward passed reward.timeout_seconds ({limit:g}); its worker was killed") from None
        finally:
            self.free.put_nowait(index)

    def close(self) -> None:
        for worker, _ in self.workers:
            worker.kill()

    def _spawn(self) -> tuple[Worker, asyncio.Future[bool]]:
        worker = Worker("megatron_rl.tasks.reward_pool", "the reward's worker")
        return worker, asyncio.wrap_future(worker.call("load", self.settings))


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
