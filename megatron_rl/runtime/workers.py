"""Helper processes that serve an object's async methods."""

import asyncio
import contextlib
import itertools
import logging
import os
import pkgutil
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, NamedTuple

from megatron_rl.runtime import log
from megatron_rl.runtime.child_process import ChildProcess, child_environment
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.hosts import Host
from megatron_rl.runtime.network import allow_many_sockets
from megatron_rl.runtime.struck_log import StruckLog
from megatron_rl.runtime.threads import background_loop

MAX_THREADS = 4096
# The channel arrives as the standard input and output, which are freed before anything can print or read.
_MAIN = f"""
import os
channel = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
from {__name__} import serve
serve(channel)
"""
_between_loops: list[Callable[[], None]] = []
_is_a_worker = False

type Method[Service, **P, T] = Callable[Concatenate[Service, P], Coroutine[Any, Any, T]]


class WorkerDied(RunError):
    pass


class Request(NamedTuple):
    getters: tuple[str, ...]
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    async def run_on(self, target: object) -> Any:
        for getter in self.getters:
            target = getattr(target, getter)()
        return await getattr(target, self.method)(*self.args, **self.kwargs)


@dataclass
class Remote[Service]:
    """An object in a worker. Calls name its methods themselves, so that mypy checks them:

    `worker.call(RolloutService.collect, step)` gives a future of what `collect` returns.
    """

    send: Callable[[Request], Future[Any]]
    getters: tuple[str, ...] = ()  # the methods that lead from the worker's service to this object

    def call[**P, T](self, method: Method[Service, P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self.send(Request(self.getters, method.__name__, args, kwargs))

    @classmethod
    def here(cls, service: Service, loop: asyncio.AbstractEventLoop | None = None) -> "Remote[Service]":
        """For an object in this process. Its methods run on `loop`, or by default in a thread."""
        return cls(lambda request: asyncio.run_coroutine_threadsafe(request.run_on(service), loop or background_loop()))

    def part[Part](self, getter: Callable[[Service], Part]) -> "Remote[Part]":
        """The object that the plain method `getter` returns in the worker."""
        return Remote(self.send, (*self.getters, getter.__name__))


class Worker[Service](Remote[Service]):
    """A process that makes an instance of `service`, without arguments, and serves it."""

    def __init__(
        self, service: type[Service], name: str, log_file: Path | None = None, host: Host | None = None
    ) -> None:
        """It runs on this node if there is no `host`, or if that cannot be reached."""
        super().__init__(self._send)
        self.name = name
        self.child = None
        self.log = None
        service_name = f"{service.__module__}:{service.__name__}"
        link = host.start(worker_command, service_name) if host else None
        self.host = host if link else None
        if not link:
            link, theirs = socket.socketpair()
            # What a worker's own workers print passes through its log.
            self.log = None if _is_a_worker else StruckLog(log_file)
            with theirs, self.log.inlet if self.log else contextlib.nullcontext() as output:
                self.child = ChildProcess(*worker_command(service_name), output, channel=theirs)
        self.link = link
        self.connection = Connection(os.dup(link.fileno()))
        self.alive = True
        self.waiting: dict[int, Future[Any]] = {}
        self.numbers = itertools.count()
        self.sending = threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    def kill(self) -> None:
        """Also ends any process that the worker has started."""
        if self.child:
            self.child.stop()
        with contextlib.suppress(OSError):  # at which its host stops it
            self.link.shutdown(socket.SHUT_RDWR)
        if self.log:
            self.log.wait()
        self.alive = False

    def _send(self, request: Request) -> Future[Any]:
        future: Future[Any] = Future()
        with self.sending:
            if not self.alive:
                future.set_exception(self._death())
                return future
            number = next(self.numbers)
            self.waiting[number] = future
            with contextlib.suppress(OSError):  # the reader reports the death
                self.connection.send((number, request))
        return future

    def _death(self) -> WorkerDied:
        if self.child:
            return WorkerDied(f"{self.name} ended with exit code {self.child.process.returncode}")
        return WorkerDied(f"{self.name} on the node at {self.host.address if self.host else ''} ended")

    def _read(self) -> None:
        try:
            while True:
                number, error, value = self.connection.recv()
                if number is None:
                    log.log(*value)
                else:
                    _settle(self.waiting.pop(number), error, value)
        except Exception as error:  # whatever it is, no caller may be left waiting
            if not isinstance(error, EOFError | OSError):
                log.warning(f"a reply of {self.name} cannot be read: {error!r}")
        self.kill()
        with self.sending:
            self.connection.close()
            self.link.close()
            while self.waiting:
                _settle(self.waiting.popitem()[1], self._death(), None)


def worker_command(service_name: str) -> tuple[list[str], dict[str, str]]:
    return [sys.executable, "-uP", "-c", _MAIN, service_name], child_environment()


def _settle(future: Future[Any], error: Exception | None, value: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # the caller gave up
        if error:
            future.set_exception(error)
        else:
            future.set_result(value)


def serve(channel: int) -> None:
    """The child's side, as its main program. Calls run concurrently on the main thread's event loop."""
    global _is_a_worker
    _is_a_worker = True
    service = pkgutil.resolve_name(sys.argv[1])()
    connection = Connection(channel)
    sending = threading.Lock()
    allow_many_sockets()
    loop = asyncio.new_event_loop()
    # Threads start only when needed. With asyncio's few, `to_thread` calls would queue while their timeouts run.
    loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))

    def send(*message: Any) -> None:
        with sending:
            connection.send(message)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(None, None, (record.levelno, record.getMessage()))

    async def answer(number: int, request: Request) -> None:
        try:
            send(number, None, await request.run_on(service))
        except (InputError, RunError) as error:
            send(number, error, None)
        except BaseException:
            send(number, RunError(traceback.format_exc()), None)

    def read() -> None:
        try:
            while True:
                asyncio.run_coroutine_threadsafe(answer(*connection.recv()), loop)
        except Exception as error:
            if not isinstance(error, EOFError | OSError):
                traceback.print_exc()
            os._exit(1)  # no further call could arrive

    log.addHandler(Forward())
    log.setLevel(logging.INFO)
    log.propagate = False
    threading.Thread(target=read, daemon=True).start()
    while True:
        loop.run_forever()
        while _between_loops:
            _between_loops.pop(0)()


async def outside_the_loop[T](function: Callable[[], T]) -> T:
    """Calls a function in a worker as a plain script would: on the main thread, with no event loop running.

    Only there can it use both `asyncio.run` and signals. The worker does nothing else meanwhile.
    """
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def run() -> None:
        try:
            done.set_result((function(), None))
        except BaseException as error:
            done.set_result((None, error))

    _between_loops.append(run)
    loop.stop()
    result, error = await asyncio.shield(done)
    if error:
        raise error
    return result
