"""Ends the whole job when one rank fails or hangs, leaving every rank's stack and the first cause."""

import errno
import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from megatron_rl.runtime.errors import InputError, RunError, printable
from megatron_rl.runtime.files import replace_file

_stacks: IO[str] | None = None
_timeout_seconds = 0.0
_store: Any = None
_ending = threading.Lock()


def watch_peers(store: Any) -> None:
    """Exits when another rank reports a failure or the launcher dies, even from inside a collective."""
    global _store
    _store = store
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    own_connection = store.clone()

    def watch() -> None:
        try:
            while not own_connection.check(["failure"]):
                if launcher is not None and os.getppid() != launcher:
                    raise ConnectionError
                time.sleep(1)
            _end(own_connection.get("failure").decode(), code=1, show=False)
        except (ConnectionError, RuntimeError):
            _end("torchrun is gone, so this rank ends too", code=1, show=True)

    threading.Thread(target=watch, daemon=True).start()


def watch_progress(stacks_file: Path, timeout_seconds: float) -> None:
    global _stacks, _timeout_seconds
    # Collectives time out first, which gives a better message than this last resort.
    _stacks = stacks_file.open("a")
    _timeout_seconds = timeout_seconds * 1.2 + 5
    faulthandler.enable(_stacks)
    faulthandler.register(signal.SIGTERM, _stacks, chain=True)
    progress()


def progress() -> None:
    if _stacks is not None:
        faulthandler.dump_traceback_later(_timeout_seconds, exit=True, file=_stacks)


def stop_watching_progress() -> None:
    global _stacks
    faulthandler.cancel_dump_traceback_later()
    faulthandler.unregister(signal.SIGTERM)
    faulthandler.disable()
    _stacks = None


@contextmanager
def ending_the_process() -> Iterator[None]:
    """Wraps a rank's whole program."""
    try:
        yield
    except BaseException as error:
        fail(error)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(0)  # all is saved, and tearing process groups down can hang


def fail(error: BaseException) -> NoReturn:
    if isinstance(error, KeyboardInterrupt):
        _end("interrupted", code=130, show=os.environ.get("RANK", "0") == "0")
    explained = isinstance(error, InputError | RunError)
    text = f"error: {error}" if explained else "".join(traceback.format_exception(error)).rstrip()
    if not explained and _stacks is not None and "timed out" in str(error).lower():
        text += f"\nA rank hung for run.timeout_seconds; every rank's stack is in {Path(_stacks.name).parent}"
    if any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT)):  # torch wraps these in its own errors
        text += "\nThe disk is full. Make room and launch again, which resumes from the newest complete checkpoint"
    cause = message = printable(f"rank {os.environ.get('RANK', 0)}: {text}")
    if _store is not None:
        with suppress(RuntimeError):
            cause = _store.compare_set("failure", "", message).decode()
    if _stacks is not None:
        with suppress(OSError):
            print(message, file=_stacks, flush=True)
    _end(cause, code=2 if isinstance(error, InputError) else 1, show=cause == message)


def _end(cause: str, code: int, show: bool) -> NoReturn:
    """Any of these files may lie on a full disk, and the others must still be written."""
    _ending.acquire()
    if _stacks is not None:
        faulthandler.dump_traceback(_stacks)
    if show:
        with suppress(OSError):
            print(cause, file=sys.stderr, flush=True)
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun prints this last
        report = {"message": cause, "extraInfo": {"py_callstack": cause, "timestamp": str(int(time.time()))}}
        with suppress(OSError):
            replace_file(Path(error_file), json.dumps({"message": report}))  # torchrun fails on an empty one
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # a clean shutdown would wait for collectives that never finish
