"""Passes on what users' code prints, with secrets struck from it."""

import contextlib
import os
import threading
from pathlib import Path
from typing import Any, TextIO

from megatron_rl.runtime.redaction import without_known_secrets

LONGEST_LINE = 2**20


class StruckLog:
    def __init__(self, file: Path | None) -> None:
        """Give `inlet` to a child, and then close it. Without a file, its output goes to this process's stderr."""
        reading, writing = os.pipe()
        self.outlet = os.fdopen(reading, encoding="utf-8", errors="replace")
        self.inlet = os.fdopen(writing, "wb")
        self.file = file.open("ab", buffering=0) if file else os.fdopen(os.dup(2), "wb", buffering=0)
        self.copying = threading.Thread(target=self._copy, daemon=True)
        self.copying.start()

    def wait(self) -> None:
        """For the last lines of a child that has ended. Something that it has started may keep the pipe open."""
        self.copying.join(1)

    def _copy(self) -> None:
        with self.outlet, self.file:
            while line := self.outlet.readline(LONGEST_LINE):
                with contextlib.suppress(OSError):  # on a full disk the child must not block
                    self.file.write(without_known_secrets(line).encode())


class StruckStream:
    """For code that runs in this very process."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(without_known_secrets(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
