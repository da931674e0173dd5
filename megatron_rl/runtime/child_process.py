"""Child processes that never outlive their parent, and take with them whatever they have started."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

# The parent holds the other end of the guard's standard input, so `read` returns however the parent ends. The guard
# is a process of its own because the child may be stuck, or be a program that knows nothing of us.
_GUARD = """trap "" TERM HUP; read _; [ "$1" = 0 ] || { kill -TERM 0; sleep "$1"; }; kill -KILL 0"""
_TORCHRUN_VARIABLES = ("TORCHELASTIC_", "MASTER_", "ROLE_", "GROUP_", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class ChildProcess:
    """A command in a process group of its own, which a guard leads."""

    def __init__(
        self,
        command: Sequence[str],
        environment: dict[str, str],
        output: IO[Any] | None = None,
        pass_fds: Sequence[int] = (),
        grace_seconds: int = 0,
    ) -> None:
        """With `grace_seconds`, the group gets SIGTERM that long before SIGKILL."""
        self.grace_seconds, self.stopping = grace_seconds, threading.Lock()
        self.guard = subprocess.Popen(
            ["sh", "-c", _GUARD, "megatron-rl-guard", str(grace_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=pass_fds,
                process_group=self.guard.pid,
            )
        except BaseException:
            self._kill_group()
            raise

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def stop(self) -> None:
        """Ends the whole group. Any thread may call this, any number of times."""
        with self.stopping:
            if self.guard.returncode is not None:
                return
            if self.grace_seconds:
                os.killpg(self.guard.pid, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(self.grace_seconds)
            self._kill_group()
            self.process.kill()  # in case it has left the group
            self.process.wait()

    def _kill_group(self) -> None:
        # Only here is the guard waited for. Until then no other process can get its id, which is the group's.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.guard.pid, signal.SIGKILL)
        self.guard.communicate()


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
