"""A worker that belongs to rank 0, as all ranks see it."""

from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass

from megatron_rl.runtime.workers import Method, Remote
from megatron_rl.runtime.world import World


@dataclass
class LeadersWorker[Service]:
    world: World
    remote: Remote[Service] | None  # None on every rank but 0

    def ask[**P, T](self, method: Method[Service, P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Every rank calls this and waits. Rank 0 gets the result, and a RunError is raised on all."""
        return self.world.ask_leader(lambda: self.call(method, *args, **kwargs).result())

    def ask_and_meanwhile[**P, T](
        self, meanwhile: Callable[[], None], method: Method[Service, P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """As `ask`, but all ranks call `meanwhile` once a second."""
        calls = [self.call(method, *args, **kwargs)] if self.remote else []
        while self.world.any(bool(self.world.on_leader(lambda: futures.wait(calls, timeout=1).not_done))):
            meanwhile()
        return self.world.ask_leader(lambda: calls[0].result())

    def call[**P, T](self, method: Method[Service, P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Only rank 0 calls this, and it does not wait."""
        assert self.remote, "only rank 0 has the worker"
        return self.remote.call(method, *args, **kwargs)

    def part[Part](self, getter: Callable[[Service], Part]) -> "LeadersWorker[Part]":
        return LeadersWorker(self.world, self.remote.part(getter) if self.remote else None)
