"""Decides what the trainer's ranks do next, and which weights the servers hold.

Commands run in the order in which they come. Servers without adapters hold one snapshot at a time, and get the next
when the requests for the last have ended. Where the two sides share their GPUs, each keeps them while it has work, but
for no more than TURN_SECONDS if the other is waiting.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from megatron_rl.servers.fleet import Fleet
from megatron_rl.tinker import commands
from megatron_rl.tinker.commands import Command, Serve, Snapshot

TURN_SECONDS = 30.0
POLL_SECONDS = 0.25  # for what wakes nobody, such as a server's return


class Turns:
    def __init__(self, fleet: Fleet, held: Snapshot, colocated: bool) -> None:
        self.fleet = fleet
        self.colocated = colocated
        self.queue: deque[tuple[Command, asyncio.Future[Any]]] = deque()
        self.running: tuple[Command, asyncio.Future[Any] | None] | None = None
        self.busy_models = 0  # one has work also between two of its commands
        self.held = held
        self.users = 0  # of those weights
        self.tasks: set[asyncio.Task[Any]] = set()  # of those users
        self.waiting: list[tuple[Snapshot, asyncio.Future[None]]] = []
        self.has_news = asyncio.Event()
        self.turn_began = time.monotonic()
        self.was_trainers_turn = False  # when the latest sync began

    async def run(self, command: Command) -> Any:
        outcome = asyncio.get_running_loop().create_future()
        self.queue.append((command, outcome))
        self.has_news.set()
        return await outcome

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self.busy_models += 1
        try:
            yield
        finally:
            self.busy_models -= 1
            self.has_news.set()

    @contextlib.asynccontextmanager
    async def holding(self, snapshot: Snapshot) -> AsyncIterator[None]:
        """No request passes one that waits for other weights."""
        admission = asyncio.get_running_loop().create_future()
        self.waiting.append((snapshot, admission))
        if len(self.waiting) == 1 and not self._is_changing:
            self._admit()
        self.has_news.set()
        task = asyncio.current_task()
        assert task
        try:
            await admission
            self.tasks.add(task)
            yield
        finally:
            self.tasks.discard(task)
            if not admission.done() or admission.cancelled():
                self.waiting = [pair for pair in self.waiting if pair[1] is not admission]
            elif not admission.exception():
                self.users -= 1
            self.has_news.set()

    def finish(self, outcome: object) -> None:
        """Of the command that `next` gave last."""
        if not self.running:
            return
        command, future = self.running
        self.running = None
        if isinstance(command, Serve):
            self._finish_serving(command, outcome)
        elif future and not future.done():
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    async def next(self, seconds: float, with_sampling: bool) -> Command | None:
        """None if there is nothing to do for so long."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.has_news.clear()
            self.running = self._choose(with_sampling)
            if self.running:
                return self.running[0]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.has_news.wait(), POLL_SECONDS)
        return None

    @property
    def _is_changing(self) -> bool:
        return bool(self.running and isinstance(self.running[0], Serve) and not self.running[0].only_stale)

    def _choose(self, with_sampling: bool) -> tuple[Command, asyncio.Future[Any] | None] | None:
        serve = self._needed_sync() if with_sampling else None
        is_early = self.colocated and time.monotonic() - self.turn_began < TURN_SECONDS
        is_trainers_turn = not self.fleet.may_start.is_set()
        if serve and not (is_early and is_trainers_turn and self.busy_models):
            self.was_trainers_turn = is_trainers_turn
            return serve, None
        if not self.queue or (is_early and not is_trainers_turn and self.users and with_sampling):
            return None
        if not is_trainers_turn and not isinstance(self.queue[0][0], commands.Forget):
            self.turn_began = time.monotonic()
        return self.queue.popleft()

    def _needed_sync(self) -> Serve | None:
        if self.waiting and self.waiting[0][0].name == self.held.name:  # those before it have given up
            self._admit()
        if self.waiting and not self.users:
            return Serve(self.waiting[0][0], only_stale=False)
        # While all are down, only a sync finds out whether any comes back.
        is_any_up = any(server.state != "down" for server in self.fleet.servers)
        if self.users and self.held.name and (self.fleet.needs_weights or not (is_any_up or self.busy_models)):
            return Serve(self.held, only_stale=True)
        return None

    def _finish_serving(self, command: Serve, outcome: object) -> None:
        if self.was_trainers_turn:
            self.turn_began = time.monotonic()
        if not isinstance(outcome, Exception):
            self.held = command.snapshot
            if not command.only_stale:
                self._admit()
        elif command.only_stale:  # their clients send them again, and are then told why
            self.held = Snapshot("", None, [])
            for task in self.tasks:
                task.cancel()
        else:
            for admission in self._take_waiting(command.snapshot):
                admission.set_exception(outcome)

    def _admit(self) -> None:
        for admission in self._take_waiting(self.held):
            self.users += 1
            admission.set_result(None)

    def _take_waiting(self, snapshot: Snapshot) -> list[asyncio.Future[None]]:
        taken = [admission for wanted, admission in self.waiting if wanted.name == snapshot.name]
        self.waiting = [pair for pair in self.waiting if pair[0].name != snapshot.name]
        return [admission for admission in taken if not admission.done()]
