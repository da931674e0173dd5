"""What the rollout process knows about one SGLang server: its state, its weights and the requests in flight."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Literal

from megatron_rl.servers.client import Client, ServerDown
from megatron_rl.servers.server_process import ServerLaunch

log = logging.getLogger("megatron_rl")
POLL_SECONDS = 0.25

# A stale server answers but lacks the current weights: it has just started, or has given its memory to the trainer.
type State = Literal["down", "stale", "ready"]


class Server:
    def __init__(self, client: Client, launch: ServerLaunch | None, slots: int, on_change: Callable[[], None]) -> None:
        """`launch` is None for a server that someone else has started."""
        self.client, self.name, self.launch, self.on_change = client, client.name, launch, on_change
        self.state: State = "down"
        self.incarnation = 0  # how many times it has come up
        self.version = -1  # of its weights
        self.paused = False
        # It reports these three whenever it comes up.
        self.tensor_size, self.context_tokens = 1, 0
        self.nccl: str | None = None

        self.load = 0  # generations that are routed to it, whether sent or still waiting for a slot
        self.slots = asyncio.Semaphore(slots)
        self.requests: set[asyncio.Task[Any]] = set()

    def become(self, state: State) -> None:
        self.state = state
        self.on_change()

    async def call(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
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
            # Parsed only now, and so one at a time: thousands of parsed replies keep the garbage collector busy.
            data = request.result()
            return self.client.parse(path, data) if data.startswith(b"{") else None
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
            self.become("down")
