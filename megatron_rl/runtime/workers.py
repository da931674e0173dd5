"""Helper processes that serve an object's async methods, and never outlive their parent."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from megatron_rl.runtime.errors import InputError, RunError

log = logging.getLogger("megatron_rl")
_TORCHRUN_VARIABLES = ("TORCHELASTIC_", "MASTER_", "ROLE_", "GROUP_", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
MAX_THREADS = 4096
_between_loops: list[Callable[[], None]] = []


class WorkerDied(RunError):
    pass


def child_environment() -> dict[str, str]:
    """Without torchrun's variables, which would make a child take itself for a rank."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in ("RANK", "WORLD_SIZE") and not name.startswith(_TORCHRUN_VARIABLES)
    }


def tail(file: Path, lines: int = 20) -> str:
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - 400 * lines, 0))
        return "\n".join(stream.read().decode(errors="replace").splitlines()[-lines:])


class Worker:
    """The parent's side."""

    def __init__(self, module: str, name: str, output: IO[Any] | None = None) -> None:
        self.name = name
        self.connection, theirs = Pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-uP", "-m", module, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=child_environment(),
            start_new_session=True,
        )
        theirs.close()
        self.alive = True
        self.waiting: dict[int, Future[Any]] = {}
        self.numbers, self.sending = itertools.count(), threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self.sending:
            if not self.alive:
                future.set_exception(self._death())
                return future
            self.waiting[number := next(self.numbers)] = future
            with contextlib.suppress(OSError):  # the reader reports the death
                self.connection.send((number, method, arguments))
        return future

    def kill(self) -> None:
        """Along with any process that it started in its group."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()
        self.alive = False

    def _death(self) -> WorkerDied:
        return WorkerDied(f"{self.name} ended with exit code {self.process.returncode}")

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, error, value = self.connection.recv()
                if number is None:
                    log.log(*value)
                else:
                    _settle(self.waiting.pop(number), error, value)
        self.kill()
        with self.sending:
            self.connection.close()
            while self.waiting:
                _settle(self.waiting.popitem()[1], self._death(), None)


def _settle(future: Future[Any], error: Exception | None, value: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # the caller gave up
        future.set_exception(error) if error else future.set_result(value)


def serve(service: object) -> None:
    """The child's side, as its main program. Calls run concurrently on the main thread's event loop."""
    # The parent's death closes standard input. A process of its own then ends our whole group, users' subprocesses
    # included, even while their code holds the GIL.
    subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection, sending = Connection(int(sys.argv[1])), threading.Lock()
    os.set_inheritable(connection.fileno(), False)
    loop = asyncio.new_event_loop()
    # Threads start only when needed. With asyncio's few, `to_thread` calls would queue while their timeouts run.
    loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))

    def send(*message: Any) -> None:
        with sending:
            connection.send(message)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(None, None, (record.levelno, record.getMessage()))

    async def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            send(number, None, await getattr(service, method)(*arguments))
        except (InputError, RunError) as error:
            send(number, error, None)
        except BaseException:
            send(number, RunError(traceback.format_exc()), None)

    def read() -> None:
        try:
            while True:
                asyncio.run_coroutine_threadsafe(answer(*connection.recv()), loop)
        finally:
            os.killpg(0, signal.SIGKILL)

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
