"""Parses and decodes replies in worker processes, which is most of a long response's cost."""

from collections.abc import Callable

from megatron_rl.chat.template import Chat
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime import log
from megatron_rl.runtime.pool import WorkerPool
from megatron_rl.runtime.workers import WorkerDied
from megatron_rl.servers.generation import Piece
from megatron_rl.servers.replies import Reply, read_reply

CALLS_AT_ONCE = 3  # for each worker, so that its next reply is there when it has finished one


class ReplyPool:
    def __init__(self, size: int, model: Architecture, load_chat: Callable[[], Chat]) -> None:
        self.size = size
        self.model = model
        self.pool = WorkerPool(
            ReplyService, "a worker for replies", load=lambda worker: worker.call(ReplyService.load, model, load_chat)
        )

    async def start(self) -> None:
        await self.pool.start(self.size, CALLS_AT_ONCE)

    async def read(self, reply: Reply) -> Piece:
        try:
            return await self.pool.call(ReplyService.read, reply)
        except WorkerDied as error:
            log.warning(f"{error}; the rollout process reads its reply instead")
        return read_reply(reply, self.model)

    def close(self) -> None:
        self.pool.close()


class ReplyService:
    async def load(self, model: Architecture, load_chat: Callable[[], Chat]) -> None:
        self.model = model
        self.chat = load_chat()

    async def read(self, reply: Reply) -> Piece:
        piece = read_reply(reply, self.model)
        piece.generation.texts = self.chat.decode_response(piece.generation.tokens.tolist())
        return piece
