"""HTTP requests to one SGLang server, and the ways in which they fail."""

import json
import time
from typing import Any

import aiohttp

from megatron_rl.runtime.errors import RunError, excerpt

ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
TEACHER_KEY_VARIABLE = "MEGATRON_RL_TEACHER_KEY"
KEY_VARIABLES = (ADMIN_KEY_VARIABLE, TEACHER_KEY_VARIABLE)  # which no reward or agent gets
POLL_SECONDS = 0.25


class ServerDown(RunError):
    """The server did not answer, or is no longer to be trusted."""


class ServerSilent(ServerDown):
    """A request ran into its timeout."""


class NotSGLang(ServerDown):
    """Something else answers at the server's address."""


class WrongKey(RunError):
    """The server does not accept this job's admin key."""


class ServerRefused(RunError):
    """The server is alive and said no."""


class ServerBusy(ServerRefused):
    """Its queue is full."""


def new_session() -> aiohttp.ClientSession:
    # The server closes idle connections after 5 s; reusing one at that moment would look like a death.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2))


class Client:
    def __init__(self, name: str, url: str, session: aiohttp.ClientSession, admin_key: str) -> None:
        self.name = name
        self.url = url.rstrip("/")
        self.session = session
        self.admin_key = admin_key
        self.last_heard = self.last_generated = time.monotonic()  # when any request, and any generation, succeeded

    async def request(self, path: str, body: dict[str, Any] | None, timeout: float | None) -> bytes:
        """POSTs `body`, or GETs without one."""
        try:
            async with self.session.request(
                "GET" if body is None else "POST",
                f"{self.url}/{path}",
                json=body,
                headers={"Authorization": f"Bearer {self.admin_key}"} if self.admin_key else {},
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=30),
            ) as reply:
                status = reply.status
                data = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = ServerSilent if isinstance(error, TimeoutError) else ServerDown
            raise failure(f"/{path} failed with {type(error).__name__}") from None
        if status != 200:
            raise self._refusal(path, status, data)
        if data[:100].lstrip().startswith(b"<"):
            raise NotSGLang(f"{self.name} answered /{path} with a web page, unlike an SGLang server")
        self.last_heard = time.monotonic()
        if path == "generate":
            self.last_generated = self.last_heard
        return data

    async def get_json(self, path: str, timeout: float) -> dict[str, Any]:
        data = await self.request(path, None, timeout)
        try:
            return dict(json.loads(data))
        except (ValueError, TypeError):
            raise NotSGLang(f"{self.name} answered /{path} with {excerpt(data)}, unlike an SGLang server") from None

    def _refusal(self, path: str, status: int, data: bytes) -> RunError:
        if status in (401, 403):
            return WrongKey(
                f"{self.name} refused /{path} with {status}; "
                f"start it with an admin key, and give this job the same one in {ADMIN_KEY_VARIABLE}"
            )
        message = f"{self.name} answered /{path} with {status}: {data[:500].decode(errors='replace')}"
        if path == "generate" and status in (429, 503):
            return ServerBusy(message)
        return ServerDown(message) if status >= 500 else ServerRefused(message)
