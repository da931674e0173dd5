"""Work in a thread of its own."""

import threading
from collections.abc import Callable
from concurrent import futures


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
