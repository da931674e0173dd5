"""Child processes that never outlive their parent, and take with them whatever they have started."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

# The guard is a process of its own because the child may be stuck, or be a program that knows nothing of us.
_GUARD = """
trap '' TERM HUP
read group || exit
read _  # returns when the parent's end of the pipe closes, however the parent ends
grace=$1
shift
rm -f -- "$@"
[ "$grace" = 0 ] || kill -s TERM -- "-$group"
for _ in $(seq "$grace"); do
    sleep 1
    kill -s 0 -- "-$group" || exit
done
kill -s KILL -- "-$group"
"""
_TORCHRUN_VARIABLES = ("TORCHELASTIC_", "MASTER_", "ROLE_", "GROUP_", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class ChildProcess:
    """A command in a session of its own, with a guard that ends its process group if the parent cannot."""

    def __init__(
        self,
        command: Sequence[str],
        environment: dict[str, str],
        output: IO[Any] | None = None,
        pass_fds: Sequence[int] = (),
        grace_seconds: int = 0,
        scratch_files: Sequence[Path] = (),
        channel: socket.socket | None = None,
    ) -> None:
        """With `grace_seconds`, the group gets SIGTERM that long before SIGKILL. `scratch_files` end with it.

        A `channel` becomes its standard input and output, and leaves only its errors to `output`.
        """
        self.scratch_files = scratch_files
        self.grace_seconds = grace_seconds
        self.stopping = threading.Lock()
        self.guard = subprocess.Popen(
            ["sh", "-c", _GUARD, "megatron-rl-guard", str(grace_seconds), *scratch_files],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        try:
            self.process = subprocess.Popen(
                command,
                stdin=channel.fileno() if channel else subprocess.DEVNULL,
                stdout=channel.fileno() if channel else output,
                stderr=output,
                env=environment,
                pass_fds=pass_fds,
                start_new_session=True,  # without a terminal, a prompt for a password fails and does not hang
            )
        except BaseException:
            self.guard.communicate()
            self._remove_scratch_files()
            raise
        assert self.guard.stdin
        self.guard.stdin.write(f"{self.process.pid}\n".encode())

    @property
    def running(self) -> bool:
        # Without reaping the child, so that its id, which is the group's, cannot pass to another process before `stop`.
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self.process.returncode is None and os.waitid(os.P_PID, self.process.pid, flags) is None

    def stop(self) -> None:
        """Ends the whole group. Any thread may call this, any number of times."""
        with self.stopping:
            if self.process.returncode is not None:
                return
            if self.grace_seconds:
                self._signal_group(signal.SIGTERM)
                deadline = time.monotonic() + self.grace_seconds
                while self.running and time.monotonic() < deadline:
                    time.sleep(0.05)
            self._signal_group(signal.SIGKILL)
            self.guard.kill()
            self.guard.communicate()
            self.process.wait()
            self._remove_scratch_files()

    def _remove_scratch_files(self) -> None:
        for file in self.scratch_files:
            with contextlib.suppress(OSError):
                file.unlink()

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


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
