"""A pool of worker processes, and the one policy for their deaths and time limits.

- A dead worker is replaced and loaded again when a call needs it. A replacement that fails to load counts as dead.
- A worker that leaves a call waiting past its `Limit`, and answers no other call in that time, is killed.
- A call whose worker dies or is killed fails with `WorkerDied`. Where workers take several calls at once, another may
  have been the cause, so a pool with `spares` first tries it once more on a worker to itself. So it does when
  workers run on other nodes, whose loss is no call's fault.
- A new worker goes to the node that has the fewest, and to this one if another cannot be reached.

A pool belongs to one event loop, but any thread may close it. Synchronous code uses `threads.on_background_loop`.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.hosts import Host
from megatron_rl.runtime.workers import Method, Worker, WorkerDied

type Job[Service, T] = Callable[[PoolWorker[Service]], Awaitable[T]]


class Limit(NamedTuple):
    seconds: float
    message: str  # of the error when it is passed


class WorkerStuck(WorkerDied):
    """For the call that had the worker killed."""


class PoolWorker[Service](Worker[Service]):
    loading: asyncio.Task[Any]
    calls = 0
    last_answer = 0.0

    async def answer[T](self, call: Future[T], limit: Limit | None = None) -> T:
        """Waits for one of this worker's calls."""
        reply = asyncio.wrap_future(call)
        if not limit:
            return await reply
        started = time.monotonic()
        while not reply.done():
            # Code that blocks makes calls queue, so only a worker that answers none is stuck.
            left = max(started, self.last_answer) + limit.seconds - time.monotonic()
            if left <= 0:
                error = WorkerStuck if self.alive else WorkerDied
                reply.cancel()
                self.kill()
                raise error(limit.message)
            await asyncio.wait([reply], timeout=left)
        self.last_answer = time.monotonic()
        return reply.result()


@dataclass
class WorkerPool[Service]:
    service: type[Service]
    name: str  # of one worker, in messages
    load: Callable[[Worker[Service]], Future[Any]] | None = None  # makes each new worker's first call
    load_limit: Limit | None = None
    call_limit: Limit | None = None
    spares: int = 0  # how many second tries may run at once
    keeps_idle_workers: bool = True
    hosts: Sequence[Host] = ()  # the other nodes that take workers

    def __post_init__(self) -> None:
        self.workers: list[PoolWorker[Service]] = []
        self.spare_pool: WorkerPool[Service] | None = None
        self.is_closed = False
        self.closing = threading.Lock()

    async def start(self, size: int, calls_per_worker: int = 1) -> list[Any]:
        """Returns what `load` gave in each worker. Until the first call, it may be repeated with larger numbers."""
        self._make_room(size, calls_per_worker)
        while len(self.workers) < size:
            self._add_worker()
        return await asyncio.gather(*(worker.loading for worker in self.workers))

    async def call[**P, T](self, method: Method[Service, P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls start in order, and the wait for a free worker does not count against `call_limit`."""
        await self.room.acquire()
        tries = self._tries(lambda worker: worker.answer(worker.call(method, *args, **kwargs), self.call_limit))
        # If the caller gives up, the worker still has this call, and the next one's clock must not start yet.
        return await (asyncio.shield(_in_background(tries)) if self.call_limit else tries)

    async def run[T](self, job: Job[Service, T], before_second_try: Callable[[WorkerDied], None] | None = None) -> T:
        """As `call`, for work that makes its own calls on one worker. `before_second_try` may raise to forgo it."""
        await self.room.acquire()
        return await self._tries(job, before_second_try)

    def close(self) -> None:
        with self.closing:
            self.is_closed = True
        for worker in self.workers:
            worker.kill()
        if self.spare_pool:
            self.spare_pool.close()

    def _make_room(self, size: int, calls_per_worker: int) -> None:
        self.size = size
        self.room = asyncio.Semaphore(size * calls_per_worker)
        self.shares_workers = calls_per_worker > 1
        if self.spares and (self.shares_workers or self.hosts):
            self.spare_pool = replace(self, spares=0, keeps_idle_workers=False, hosts=())
            self.spare_pool._make_room(self.spares, 1)

    async def _tries[T](self, job: Job[Service, T], before_second_try: Callable[[WorkerDied], None] | None = None) -> T:
        try:
            return await self._try(job)
        except WorkerDied as error:
            if not self.spare_pool or (isinstance(error, WorkerStuck) and not self.shares_workers):
                raise
            if before_second_try:
                before_second_try(error)
        finally:
            self.room.release()
            if not self.keeps_idle_workers and not self.room.locked():  # no call is waiting
                for worker in self.workers:
                    if not worker.calls:
                        worker.kill()
        return await self.spare_pool.run(job)

    async def _try[T](self, job: Job[Service, T]) -> T:
        self.workers = [worker for worker in self.workers if worker.alive]
        if len(self.workers) < self.size and all(worker.calls for worker in self.workers):
            self._add_worker()
        worker = min(self.workers, key=lambda worker: worker.calls)
        worker.calls += 1
        try:
            try:
                await asyncio.shield(worker.loading)
            except (InputError, RunError) as error:
                raise WorkerDied(str(error)) from None
            return await job(worker)
        finally:
            worker.calls -= 1

    def _add_worker(self) -> None:
        with self.closing:
            if self.is_closed:
                raise WorkerDied(f"{self.name} has been stopped")
            try:
                worker = PoolWorker(self.service, self.name, host=min([None, *self.hosts], key=self._workers_on))
            except OSError as error:  # as when memory has run out, which may be why the last one died
                raise WorkerDied(f"{self.name} cannot be started: {error}") from None
            worker.loading = _in_background(self._load(worker))
            self.workers.append(worker)

    def _workers_on(self, host: Host | None) -> int:
        return sum(worker.host is host for worker in self.workers)

    async def _load(self, worker: PoolWorker[Service]) -> Any:
        try:
            return await worker.answer(self.load(worker), self.load_limit) if self.load else None
        except Exception:
            worker.kill()
            raise


def _in_background[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Its error is not logged if nobody waits for it any more."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
