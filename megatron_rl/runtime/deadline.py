"""Interrupts Python code that takes too long, even while it blocks."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Overdue(BaseException):
    """Not an Exception, so that the interrupted code's own handlers let it through."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Signals reach only the main thread, so on any other there is no limit."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise Overdue

    earlier_handler = signal.signal(signal.SIGALRM, interrupt)
    earlier_timer = signal.setitimer(signal.ITIMER_REAL, seconds, 0.5)  # again and again, past any bare `except`
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier_timer)
        signal.signal(signal.SIGALRM, earlier_handler or signal.SIG_DFL)
