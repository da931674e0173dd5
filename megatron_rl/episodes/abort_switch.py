"""Aborts an episode of a surplus group, but only where it waits for servers.

An episode that hangs or crashes in the user's code is always among the last to end. Cutting it off there would hide
the fault, so that code goes on until it fails, ends or asks for another generation.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class AbortSwitch:
    def __init__(self) -> None:
        self.is_thrown = False
        self.is_spared = False  # it is played to its end all the same
        self.has_cut_off = False
        self._scope = asyncio.timeout(None)
        self._waits = 0
        self._ended = asyncio.Event()

    def throw(self) -> None:
        self.is_thrown = True
        if self._waits:
            self._cut_off()

    async def off_the_servers(self) -> None:
        """Returns once the episode has no request under way and can make none."""
        if self.has_cut_off or self.is_spared:
            await self._ended.wait()

    @contextlib.asynccontextmanager
    async def whole_episode(self) -> AsyncIterator[None]:
        try:
            async with self._scope:
                yield
        except TimeoutError:
            if not self._scope.expired():
                raise
        finally:
            self._ended.set()

    @contextlib.asynccontextmanager
    async def abortable(self) -> AsyncIterator[None]:
        if self.is_thrown and not self.is_spared:
            self._cut_off()
            await asyncio.Future()  # until the cancellation arrives
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1

    def _cut_off(self) -> None:
        if not (self.has_cut_off or self.is_spared or self._ended.is_set()):
            self.has_cut_off = True
            self._scope.reschedule(0)
