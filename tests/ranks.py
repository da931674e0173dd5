"""Ranks under torchrun that stay up between tests and run the functions sent to them. As a program, one rank."""

import functools
import gc
import os
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

from support import torchrun


class Ranks:
    def __init__(self, size, folder):
        self.size, self.folder, self.process = size, folder, None

    def run(self, function, *arguments, timeout=240):
        """Returns each rank's result. After a failure the ranks start afresh."""
        if self.process is None:
            self._start()
        for connection in self.connections:
            connection.send((function, arguments))
        results, deadline = {}, time.monotonic() + timeout
        try:
            while pending := [c for c in self.connections if c not in results]:
                ready = wait(pending, max(deadline - time.monotonic(), 0))
                assert ready, f"{len(pending)} ranks hang in {function.__name__}"
                for connection in ready:
                    failure, results[connection] = connection.recv()
                    assert failure is None, failure
        except BaseException:
            self.stop()
            raise
        return [results[connection] for connection in self.connections]

    def stop(self):
        if self.process:
            for connection in self.connections:
                connection.close()
            self.process.terminate()
            self.process.wait(60)
        self.process = None

    def _start(self):
        address = self.folder / f"socket-{time.monotonic_ns()}"
        with Listener(str(address), backlog=self.size) as listener, (self.folder / "log").open("a") as log:
            command = torchrun(self.size, __file__, address, options=["--shutdown-timeout=1"])
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
            connections = [listener.accept() for _ in range(self.size)]
        self.connections = sorted(connections, key=lambda connection: connection.recv())


@functools.cache
def world():
    from megatron_rl.world import World

    return World.join("cpu", 200)


def train_here(config, *overrides):
    """A whole job on the ranks that are up. Returns the message of a refusal or diagnosis, if any."""
    from megatron_rl.errors import InputError, RolloutFailed, RunError
    from megatron_rl.job import Job
    from megatron_rl.loop import train
    from megatron_rl.preflight import preflight

    job = None
    try:
        train(job := Job(preflight(Path(config), overrides, world().size, read_data=world().is_leader), world()))
    except (InputError, RunError) as error:
        if world().size > 1 and not isinstance(error, RolloutFailed):  # only that one reaches every rank
            raise
        if job:
            job.close("failed")
        return str(error)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the handler would keep the job, and so its lock
    return None


if __name__ == "__main__":
    with Client(sys.argv[1]) as parent:
        parent.send(int(os.environ["RANK"]))
        try:
            while True:
                function, arguments = parent.recv()
                try:
                    parent.send((None, function(*arguments)))
                except BaseException:
                    parent.send((f"rank {os.environ['RANK']}: {traceback.format_exc()}", None))
                gc.collect()  # a finished job's process groups keep polling until they are collected
                gc.freeze()
        finally:
            os._exit(0)
