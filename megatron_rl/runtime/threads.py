"""Work that goes on beside its caller, in a thread or a task of its own."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import Any


class RunningTasks(set[asyncio.Task[Any]]):
    """Holds each task until it has ended, as an event loop does not."""

    def start[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self.discard)
        return task


def in_thread[T](function: Callable[[], T]) -> futures.Future[T]:
    """Unlike an executor's, this thread never delays the process's exit."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def on_background_loop[T](coroutine: Coroutine[Any, Any, T]) -> futures.Future[T]:
    """For a process that has no event loop of its own. Coroutines start in the order of these calls."""
    return asyncio.run_coroutine_threadsafe(coroutine, background_loop())


@functools.cache
def background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
