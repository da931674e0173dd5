"""Runs a command, and ends its whole process group once the parent's pipe closes, even by SIGKILL.

Start it as the leader of a new session, with a pipe as standard input.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

GRACE_SECONDS = 5  # a container runtime needs a moment to pass SIGTERM on


def main() -> None:
    terminated: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: terminated.append(number))
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[1]}: {error.strerror}; check server.command")
    while child.poll() is None and not select.select([0], [], [], 0.1)[0] and not terminated:
        pass
    os.killpg(0, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
