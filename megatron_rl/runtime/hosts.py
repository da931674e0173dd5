"""Starts helper processes on a job's other nodes.

A node's `Listener` takes a connection, has it prove that it knows the job's key, and starts a process whose standard
input and output are that very connection. It ends the process when the other side closes it, and the other way round.
"""

import contextlib
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from megatron_rl.runtime import log, network
from megatron_rl.runtime.child_process import ChildProcess
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.struck_log import StruckLog

CONNECT_SECONDS = 10
SILENT_SECONDS = 60  # after which a node counts as lost, and is tried again
POLL_SECONDS = 0.25

type Recipe[**P] = Callable[P, tuple[list[str], dict[str, str]]]  # gives a command and all its variables


@dataclass
class Host:
    """Another node's listener, as its client sees it."""

    address: str
    port: int
    key: str = field(repr=False)
    lost_at: float = -math.inf

    def start[**P](self, recipe: Recipe[P], *args: P.args, **kwargs: P.kwargs) -> socket.socket | None:
        """The recipe runs on that node. None if the node cannot be reached, so that the caller works elsewhere."""
        if time.monotonic() - self.lost_at < SILENT_SECONDS:
            return None
        try:
            link = socket.create_connection((self.address, self.port), CONNECT_SECONDS)
            with contextlib.ExitStack() as on_failure:
                on_failure.enter_context(link)
                with _in_time(link) as connection:
                    answer_challenge(connection, self.key.encode())
                    deliver_challenge(connection, self.key.encode())
                    connection.send((recipe, args, kwargs))
                on_failure.pop_all()
        except (OSError, EOFError, AuthenticationError) as error:
            self.lost_at = time.monotonic()
            log.warning(f"the node at {self.address} takes no workers ({error!r}), so the others do its work")
            return None
        return link


class Listener:
    """Runs in threads, so its processes end when this one does."""

    def __init__(self, address: str, key: str, hidden: Collection[str], port: int = 0) -> None:
        """No process gets the variables that are `hidden`."""
        self.key = key
        self.hidden = hidden
        self.socket = network.listen(address, port)
        self.host = Host(address, self.socket.getsockname()[1], key)
        self.children: set[ChildProcess] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # which wakes the thread that accepts
        for child in list(self.children):
            child.stop()

    def _accept(self) -> None:
        while self.socket.fileno() >= 0:
            try:
                link, _ = self.socket.accept()
            except OSError:  # it is closed, or out of descriptors for now
                time.sleep(POLL_SECONDS)
                continue
            threading.Thread(target=self._serve, args=(link,), daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with link:
            try:
                with _in_time(link) as connection:
                    deliver_challenge(connection, self.key.encode())  # nothing is unpickled before this has passed
                    answer_challenge(connection, self.key.encode())
                    recipe, args, kwargs = connection.recv()
            except (OSError, EOFError, AuthenticationError, AssertionError):
                return
            try:
                self._keep(link, *recipe(*args, **kwargs))
            except (InputError, OSError) as error:
                log.warning(f"a helper process cannot start on this node: {error}")
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _keep(self, link: socket.socket, command: list[str], variables: dict[str, str]) -> None:
        variables = {name: value for name, value in variables.items() if name not in self.hidden}
        with StruckLog(None).inlet as errors:
            child = ChildProcess(command, variables, errors, channel=link)
        self.children.add(child)
        hang_up = select.poll()
        hang_up.register(link, select.POLLRDHUP)
        with contextlib.suppress(ChildProcessError):  # `close` has stopped it
            while child.running and not hang_up.poll(1000 * POLL_SECONDS):
                pass
        child.stop()
        self.children.discard(child)


@contextlib.contextmanager
def _in_time(link: socket.socket) -> Iterator[Connection]:
    """The link as a connection for a handshake, which is broken off if it takes too long."""

    def break_off() -> None:
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)

    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A node that has lost its power closes nothing.
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENT_SECONDS // 2)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, SILENT_SECONDS // 6)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
    alarm = threading.Timer(CONNECT_SECONDS, break_off)
    alarm.start()
    try:
        with Connection(os.dup(link.fileno())) as connection:
            yield connection
    finally:
        alarm.cancel()
