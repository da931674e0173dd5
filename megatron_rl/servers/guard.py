"""Runs a command, and ends its whole process group once the parent's pipe closes, even by SIGKILL.

    guard.py GRACE_SECONDS COMMAND...

Start it as the leader of a new session, with a pipe as standard input.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys


def main() -> None:
    terminated: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: terminated.append(number))
    try:
        child = subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[2]}: {error.strerror}; check server.command")
    while child.poll() is None and not select.select([0], [], [], 0.1)[0] and not terminated:
        pass
    if grace_seconds := float(sys.argv[1]):
        os.killpg(0, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(grace_seconds)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
