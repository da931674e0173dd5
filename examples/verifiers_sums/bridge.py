"""An agent that hands its episodes to another interpreter, since verifiers and SGLang pin different packages.

That interpreter takes long to start, so each worker keeps one. It plays many episodes at once.
"""

import asyncio
import json
import uuid
from pathlib import Path
from typing import Any

from megatron_rl import Endpoint, Problem


class Player:
    def __init__(self, python: str, taskset: str) -> None:
        self.command = [python, str(Path(__file__).with_name("play.py")), taskset]
        self.waiting: dict[str, asyncio.Future[dict[str, Any]]] = {}
        self.requests: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self.running = asyncio.create_task(self._run())

    async def play(self, index: int, endpoint: Endpoint) -> float:
        name = uuid.uuid4().hex
        reply = self.waiting[name] = asyncio.get_running_loop().create_future()
        self.requests.put_nowait({"name": name, "index": index, "url": endpoint.base_url, "key": endpoint.api_key})
        try:
            await asyncio.wait([reply, self.running], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self.waiting[name]
        if not reply.done():
            raise RuntimeError(f"play.py ended with status {self.running.result()}; see logs/rollout.log")
        if "error" in reply.result():
            raise RuntimeError(reply.result()["error"])
        return float(reply.result()["reward"])

    async def _run(self) -> int:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*self.command, stdin=pipe, stdout=pipe)
        assert process.stdin and process.stdout
        sending = asyncio.create_task(self._send(process.stdin))
        async for line in process.stdout:
            reply = json.loads(line)
            if reply["name"] in self.waiting:  # unless its episode has been given up
                self.waiting[reply["name"]].set_result(reply)
        sending.cancel()
        return await process.wait()

    async def _send(self, stream: asyncio.StreamWriter) -> None:
        while True:
            stream.write(json.dumps(await self.requests.get()).encode() + b"\n")


players: dict[str, Player] = {}  # by taskset


async def play(problem: Problem, endpoint: Endpoint, python: str, taskset: str = "sums_taskset") -> float:
    if taskset not in players or players[taskset].running.done():
        players[taskset] = Player(python, taskset)
    return await players[taskset].play(int(problem.row["index"]), endpoint)
