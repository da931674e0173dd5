"""The work that clients have submitted, and its results until they are fetched.

A request's id follows from its own numbers, so one that is sent again finds the first and runs once.
"""

import asyncio
import traceback
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from megatron_rl.runtime import log
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.redaction import without_secrets

MOST_OPEN = 16_384  # requests of a session
MOST_OPEN_BYTES = 2**31
UNFETCHED_SECONDS = 3600
# A fetched result is kept for a while, in case its reply was lost.
MOST_FETCHED = 256
MOST_FETCHED_BYTES = 2**26

type Answer = bytes | dict[str, Any]  # protobuf, or JSON
type Work = Callable[[], Coroutine[Any, Any, Answer]]


class TooManyRequests(Exception):
    """The client waits, and sends the request again."""


@dataclass
class Request:
    session: str
    nbytes: int
    task: asyncio.Task[Answer]
    expiry: asyncio.TimerHandle | None = None


class Results:
    def __init__(self) -> None:
        self.open: dict[str, Request] = {}
        self.counts: Counter[str] = Counter()  # by session
        self.sizes: Counter[str] = Counter()
        self.fetched: dict[str, Answer] = {}  # the oldest first
        self.fetched_bytes = 0

    def start(self, name: str, session: str, nbytes: int, work: Work) -> None:
        """Work begins in the order of these calls."""
        if name in self.open or name in self.fetched:
            return
        if self.counts[session] >= MOST_OPEN or self.sizes[session] >= MOST_OPEN_BYTES:
            raise TooManyRequests(f"a session may have {MOST_OPEN:,} requests open, of 2 GiB in all")
        self.counts[session] += 1
        self.sizes[session] += nbytes
        self.open[name] = Request(session, nbytes, asyncio.create_task(_answer_of(work)))
        self.open[name].task.add_done_callback(lambda _: self._expire_later(name))

    async def fetch(self, name: str, seconds: float) -> Answer | None:
        """None while the work goes on. Raises KeyError for what is unknown, or has expired."""
        if name in self.fetched:
            return self.fetched[name]
        task = self.open[name].task
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            return None
        if task.cancelled():
            raise KeyError(name)
        if self.drop(name):
            self._keep_fetched(name, task.result())
        return task.result()

    def drop(self, name: str) -> bool:
        """Cancels the work, unless it has ended."""
        if not (request := self.open.pop(name, None)):
            return False
        request.task.cancel()
        if request.expiry:
            request.expiry.cancel()
        self.counts[request.session] -= 1
        self.sizes[request.session] -= request.nbytes
        if not self.counts[request.session]:
            del self.counts[request.session], self.sizes[request.session]
        return True

    def of_session(self, session: str) -> dict[str, Request]:
        return {name: request for name, request in self.open.items() if request.session == session}

    def _expire_later(self, name: str) -> None:
        if request := self.open.get(name):
            request.expiry = asyncio.get_running_loop().call_later(UNFETCHED_SECONDS, self.drop, name)

    def _keep_fetched(self, name: str, answer: Answer) -> None:
        self.fetched[name] = answer
        self.fetched_bytes += len(answer)
        while len(self.fetched) > MOST_FETCHED or (self.fetched_bytes > MOST_FETCHED_BYTES and len(self.fetched) > 1):
            self.fetched_bytes -= len(self.fetched.pop(next(iter(self.fetched))))


async def _answer_of(work: Work) -> Answer:
    """A failure is an answer too. The SDK would repeat any status but 200 without end."""
    try:
        return await work()
    except InputError as error:
        return {"error": str(error), "category": "user"}
    except Exception as error:
        log.warning(f"a client's request failed: {error if isinstance(error, RunError) else traceback.format_exc()}")
        return {"error": without_secrets(f"the server has failed: {error}"), "category": "server"}
