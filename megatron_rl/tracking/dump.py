"""Writes rollouts.jsonl. With workers, it does so while the next step runs. As a program, this is one worker."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from megatron_rl.data.rollout_format import write_line
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.runtime.pool import WorkerPool
from megatron_rl.runtime.redaction import without_known_secrets
from megatron_rl.runtime.threads import in_thread, on_background_loop
from megatron_rl.runtime.workers import WorkerDied, serve

if TYPE_CHECKING:
    from megatron_rl.tracking.run_folder import RunFolder

TRAJECTORIES_A_CALL = 16
CALLS_AT_ONCE = 2  # for each worker

type Some = tuple[Trajectory, ...]


class Dump:
    def __init__(self, folder: "RunFolder", workers: int) -> None:
        self.folder = folder
        self.pool = WorkerPool(LineWriter, "a worker for rollout.dump")
        on_background_loop(self.pool.start(workers, CALLS_AT_ONCE)).result()
        self.pending: Future[None] | None = None

    def write(self, step: int, trajectories: list[Trajectory]) -> None:
        self.wait()  # so that lines stay in order, and steps cannot pile up in memory
        for trajectory, notes in zip(trajectories, without_known_secrets([each.notes for each in trajectories])):
            trajectory.notes = notes
        if self.pool.size:
            self.pending = in_thread(lambda: self.folder.append("rollouts.jsonl", self._lines(step, trajectories)))
        else:
            self.folder.append("rollouts.jsonl", (write_line(trajectory, step) for trajectory in trajectories))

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
        calls: list[tuple[Future[str], int, Some]] = []
        for some in itertools.batched(trajectories, TRAJECTORIES_A_CALL):
            calls.append((on_background_loop(self.pool.call(LineWriter.lines, step, some)), step, some))
            if len(calls) > CALLS_AT_ONCE * self.pool.size:  # or the lines would pile up in memory
                yield _result(*calls.pop(0))
        yield from itertools.starmap(_result, calls)


def _result(call: Future[str], step: int, trajectories: Some) -> str:
    try:
        return call.result()
    except WorkerDied:  # which must cost neither the lines nor the checkpoint that waits for them
        return _as_lines(step, trajectories)


def _as_lines(step: int, trajectories: Some) -> str:
    return "".join(write_line(trajectory, step) for trajectory in trajectories)


class LineWriter:
    async def lines(self, step: int, trajectories: Some) -> str:
        return _as_lines(step, trajectories)


if __name__ == "__main__":
    serve(LineWriter())
