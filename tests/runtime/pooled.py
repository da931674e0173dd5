"""A service that misbehaves on request."""

import asyncio
import os
import time
from pathlib import Path


class Troubled:
    async def load(self, file):
        self.loaded = Path(file).read_text()
        time.sleep(3600 if self.loaded == "block" else 0)
        return self.loaded

    async def do(self, what, seconds=0.0):
        await asyncio.sleep(seconds)
        if what == "exit":
            os._exit(3)
        if what == "raise":
            raise KeyError("no such thing")
        time.sleep(3600 if what == "block" else 0)
        return os.getpid(), self.loaded
