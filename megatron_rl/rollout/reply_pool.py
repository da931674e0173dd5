"""Parses and decodes replies in worker processes, which is most of a long response's cost. As a program, one worker."""

import asyncio
import logging
from collections.abc import Callable

from megatron_rl.chat.template import Chat
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.workers import Worker, WorkerDied, serve
from megatron_rl.servers.replies import Generation, Reply, read_reply

log = logging.getLogger("megatron_rl")
CALLS_AT_ONCE = 3  # for each worker, so that its next reply is there when it has finished one


class ReplyPool:
    def __init__(self, size: int, model: Architecture, load_chat: Callable[[], Chat]) -> None:
        self.model = model
        self.load_chat = load_chat
        self.workers = [Worker(ReplyService, "a worker for replies") for _ in range(size)]
        self.free: asyncio.Queue[Worker[ReplyService]] = asyncio.Queue()

    async def start(self) -> None:
        loading = [worker.call(ReplyService.load, self.model, self.load_chat) for worker in self.workers]
        await asyncio.gather(*map(asyncio.wrap_future, loading))
        for worker in self.workers * CALLS_AT_ONCE:
            self.free.put_nowait(worker)

    async def read(self, reply: Reply) -> Generation:
        worker = await self.free.get()
        try:
            if worker.alive:
                return await asyncio.wrap_future(worker.call(ReplyService.read, reply))
        except WorkerDied as error:
            log.warning(f"{error}; the rollout process reads its share of the replies from now on")
        finally:
            self.free.put_nowait(worker)
        return read_reply(reply, self.model)

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()


class ReplyService:
    async def load(self, model: Architecture, load_chat: Callable[[], Chat]) -> None:
        self.model = model
        self.chat = load_chat()

    async def read(self, reply: Reply) -> Generation:
        generation = read_reply(reply, self.model)
        generation.texts = self.chat.decode_response(generation.tokens.tolist())
        return generation


if __name__ == "__main__":
    serve(ReplyService())
