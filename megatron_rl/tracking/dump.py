"""Writes rollouts.jsonl. With workers, it does so while the next step runs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

from megatron_rl.data.rollout_format import write_line
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.runtime.pool import WorkerPool
from megatron_rl.runtime.redaction import without_known_secrets
from megatron_rl.runtime.threads import in_thread, on_background_loop
from megatron_rl.runtime.workers import WorkerDied

TRAJECTORIES_A_CALL = 16
CALLS_AT_ONCE = 2  # for each worker


class Dump:
    def __init__(self, append: Callable[[str, Iterable[str]], None], workers: int) -> None:
        self.append = append  # lines to the run's file of that name
        self.pool = WorkerPool(LineWriter, "a worker for rollout.dump")
        on_background_loop(self.pool.start(workers, CALLS_AT_ONCE)).result()
        self.pending: Future[None] | None = None

    def write(self, step: int, trajectories: list[Trajectory]) -> None:
        self.wait()  # so that lines stay in order, and steps cannot pile up in memory
        for trajectory, notes in zip(trajectories, without_known_secrets([each.notes for each in trajectories])):
            trajectory.notes = notes
        if self.pool.size:
            self.pending = in_thread(lambda: self.append("rollouts.jsonl", self._lines(step, trajectories)))
        else:
            self.append("rollouts.jsonl", (write_line(trajectory, step) for trajectory in trajectories))

    def wait(self) -> None:
        """Call before a checkpoint, which must never be on disk before its step's lines."""
        pending = self.pending
        self.pending = None
        if pending:
            pending.result()

    def close(self) -> None:
        self.wait()
        self.pool.close()

    def _lines(self, step: int, trajectories: list[Trajectory]) -> Iterator[str]:
        calls: list[Future[str]] = []
        for some in itertools.batched(trajectories, TRAJECTORIES_A_CALL):
            calls.append(on_background_loop(self._from_a_worker(step, some)))
            if len(calls) > CALLS_AT_ONCE * self.pool.size:  # or the lines would pile up in memory
                yield calls.pop(0).result()
        yield from (call.result() for call in calls)

    async def _from_a_worker(self, step: int, trajectories: Sequence[Trajectory]) -> str:
        try:
            return await self.pool.call(LineWriter.lines, step, trajectories)
        except WorkerDied:  # which must cost neither the lines nor the checkpoint that waits for them
            return await LineWriter().lines(step, trajectories)


class LineWriter:
    async def lines(self, step: int, trajectories: Sequence[Trajectory]) -> str:
        return "".join(write_line(trajectory, step) for trajectory in trajectories)
