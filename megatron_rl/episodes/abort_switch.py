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
        self.waits = 0  # for servers, now
        self.ended = asyncio.Event()

    @contextlib.asynccontextmanager
    async def whole_episode(self) -> AsyncIterator[None]:
        try:
            async with self._scope:
                yield
        except TimeoutError:
            if not self._scope.expired():
                raise
        finally:
            self.ended.set()

    @contextlib.asynccontextmanager
    async def abortable(self) -> AsyncIterator[None]:
        if self.is_thrown and not self.is_spared:
            self.cut_off()
            await asyncio.Future()  # until the cancellation arrives
        self.waits += 1
        try:
            yield
        finally:
            self.waits -= 1

    def cut_off(self) -> None:
        if not (self.has_cut_off or self.is_spared or self.ended.is_set()):
            self.has_cut_off = True
            self._scope.reschedule(0)


async def abort(switches: list[AbortSwitch]) -> None:
    """Returns once none of these episodes has a request under way or can make one."""
    for switch in switches:
        switch.is_thrown = True
        if switch.waits:
            switch.cut_off()
    for switch in switches:
        if switch.has_cut_off or switch.is_spared:
            await switch.ended.wait()
