"""What the rollout process knows about one SGLang server: its state, its weights and the requests in flight."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, Literal

from megatron_rl.runtime import log
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.client import Client, ServerDown
from megatron_rl.servers.launch.keeper import Launch

# A stale server answers but lacks the current weights: it has just started, or has given its memory to the trainer.
type State = Literal["down", "stale", "ready"]


class Idleness:
    """Counts the time outside all of its `with` blocks."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.open = 0
        self.seconds = 0.0
        self.since = clock()

    def __enter__(self) -> None:
        self._count()
        self.open += 1

    def __exit__(self, *_: object) -> None:
        self._count()
        self.open -= 1

    def read_seconds(self) -> float:
        self._count()
        return self.seconds

    def take_seconds(self) -> float:
        """Since the last call."""
        seconds = self.read_seconds()
        self.seconds = 0.0
        return seconds

    def _count(self) -> None:
        now = self.clock()
        self.seconds += 0 if self.open else now - self.since
        self.since = now


class Server:
    def __init__(self, client: Client, launch: Launch | None, slots: int, on_change: Callable[[], None]) -> None:
        """`launch` is None for a server that someone else has started."""
        self.client = client
        self.name = client.name
        self.launch = launch
        self.on_change = on_change
        self.state: State = "down"
        self.incarnation = 0  # how many times it has come up
        self.version = -1  # of its weights
        self.may_generate = asyncio.Event()  # it is cleared for a sync, and for the trainer's turn on its GPUs
        self.may_generate.set()
        self.has_process = False  # one of the job's own, which may still be loading
        self.start_failure: RunError | None = None  # why it has never come up
        self.needed_context = 0  # the job's, once that is settled
        # It reports these whenever it comes up.
        self.model_path: str | None = None
        self.tensor_size = 1
        self.attention_replicas = 1
        self.context_tokens = 0
        self.nccl: str | None = None
        self.why_no_shards: str | None = None
        self.watchdog_seconds = math.inf  # SGLang takes a longer pause that keeps the cache for a hang
        self.adapter_rank = 0  # the highest that it can serve
        self.adapters: list[str] = []  # the names of those that it has loaded. Requests name the last

        self.load = 0  # generations that are routed to it, whether sent or still waiting for a slot
        self.slots = asyncio.Semaphore(slots)
        self.requests: set[asyncio.Task[Any]] = set()
        self.idleness = Idleness()

    @property
    def paused(self) -> bool:
        return not self.may_generate.is_set()

    async def wait_while_paused(self) -> None:
        while self.paused:
            await self.may_generate.wait()
        if self.state != "ready":
            raise ServerDown(f"{self.name} went down")

    def become(self, state: State) -> None:
        self.state = state
        self.on_change()

    async def call(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> bytes:
        """POSTs `body`, or GETs without one. Any failure but a refusal takes the server down."""
        incarnation = self.incarnation
        if self.state == "down":
            raise ServerDown(f"{self.name} is down")
        request = asyncio.create_task(self.client.request(path, body, timeout))
        self.requests.add(request)
        try:
            await asyncio.wait([request])
            if request.cancelled():
                raise ServerDown(f"{self.name} went down")
            return request.result()
        except ServerDown as error:
            if incarnation == self.incarnation:
                self.fail(str(error))
            raise
        finally:
            self.requests.discard(request)
            request.cancel()

    def fail(self, reason: str) -> None:
        if self.state != "down":
            log.warning(f"{self.name} is down, and its requests will be sent again: {reason}")
            for request in self.requests:
                request.cancel()
            self.may_generate.set()  # so that the requests which wait for it go elsewhere
            self.become("down")
