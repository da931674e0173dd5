"""The HTTP server behind all endpoints. It has two routes, and passes nothing on to the model's servers."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator

from aiohttp import web

from megatron_rl.data.environment import Endpoint
from megatron_rl.episodes.agents.chat_completions import MODEL_NAME, Refusal
from megatron_rl.episodes.agents.session import Session
from megatron_rl.runtime import network
from megatron_rl.runtime.errors import InputError

MAX_REQUEST_MIB = 32
_MODEL = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "megatron-rl"}


class Gateway:
    def __init__(self, host: str) -> None:
        self.host = host
        self.sessions: dict[str, tuple[str, Session]] = {}  # by the name in its URL, with its key
        application = web.Application(client_max_size=MAX_REQUEST_MIB * 2**20, middlewares=[_errors_as_openai_does])
        application.router.add_post("/episodes/{name}/v1/chat/completions", self._complete)
        application.router.add_get("/episodes/{name}/v1/models", self._models)
        application.router.add_get("/episodes/{name}/v1/models/{model:.+}", self._models)
        # Cancelling a handler is how a client that has hung up is noticed.
        self.runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def start(self) -> None:
        try:
            listener = network.listen(self.host)
        except OSError as error:
            raise InputError(
                f"environment.host: cannot listen at {self.host} ({error}); give this node's address"
            ) from None
        self.url = f"http://{network.host_and_port(self.host, listener.getsockname()[1])}"
        await self.runner.setup()
        await web.SockSite(self.runner, listener, backlog=4096).start()

    async def close(self) -> None:
        await self.runner.cleanup()

    @contextlib.contextmanager
    def serving(self, session: Session) -> Iterator[Endpoint]:
        name = secrets.token_hex(8)
        key = f"sk-{secrets.token_hex(24)}"
        self.sessions[name] = key, session
        try:
            yield Endpoint(f"{self.url}/episodes/{name}/v1", key, MODEL_NAME)
        finally:
            del self.sessions[name]
            session.close()

    async def _complete(self, request: web.Request) -> web.Response:
        self._session(request)  # before reading what may be a large body
        data = await request.read()
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # the official clients send it
        asked, completion = await self._session(request).complete(data, is_retry)
        if asked.stream:
            return web.Response(text="".join(completion.events(asked.stream_options)), content_type="text/event-stream")
        return web.json_response(completion.whole())

    async def _models(self, request: web.Request) -> web.Response:
        model = _MODEL | {"max_model_len": self._session(request).recorder.context_tokens}
        return web.json_response(model if "model" in request.match_info else {"object": "list", "data": [model]})

    def _session(self, request: web.Request) -> Session:
        key, session = self.sessions.get(request.match_info["name"], ("", None))
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if session is None or not secrets.compare_digest(given, f"Bearer {key}".encode()):
            message = "this key does not open this endpoint, or its episode has ended"
            raise Refusal(message, code="invalid_api_key", status=401)
        return session


@web.middleware
async def _errors_as_openai_does(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(f"a request may have up to {MAX_REQUEST_MIB} MiB", code="request_too_large", status=413)
    except web.HTTPClientError as error:
        message = "an endpoint serves only POST chat/completions and GET models; use the Chat Completions API"
        refusal = Refusal(message, code="unknown_url", status=error.status)
    return web.json_response(refusal.body(), status=refusal.status, headers={"x-should-retry": "false"})
