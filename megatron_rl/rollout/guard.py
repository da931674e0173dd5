"""Runs a command, and ends its whole process group once the parent's pipe closes, even by SIGKILL.

Start it as the leader of a new session, with a pipe as standard input.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

GRACE_SECONDS = 5  # a container runtime needs a moment to pass SIGTERM on


def main() -> None:
    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[1]}: {error.strerror}; check server.command")
    threading.Thread(target=lambda: (os.read(0, 1), ending.set()), daemon=True).start()
    while child.poll() is None and not ending.wait(0.1):
        pass
    os.killpg(0, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
