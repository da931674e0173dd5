"""Stands for SGLang servers where a benchmark needs many, or ones of a known speed. It runs no model."""

import asyncio
import functools
import json
import socket
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import web

from megatron_rl.benchmarks.synthetic import TINY_CONFIG, write_byte_tokenizer, write_random_model
from megatron_rl.config.schema import Config
from megatron_rl.data.environment import Outcome, Problem, Response
from megatron_rl.runtime.workers import Remote
from megatron_rl.servers.pauses import Pauses
from megatron_rl.servers.weight_client import WeightClient


class StandIn:
    def __init__(self) -> None:
        self.version = "default"
        self.seconds_per_request = 0.0
        self.served = 0
        self.device = asyncio.Lock()  # requests take turns, as they would share a GPU

    async def start(self) -> str:
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self.handle)
        self.runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await self.runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(self.runner, listener, backlog=1024).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def handle(self, request: web.Request) -> web.Response:
        body = await request.json() if request.can_read_body else {}
        if request.match_info["path"] == "generate":
            return web.json_response(await self.generate(body))
        return self.confirm(body)

    def confirm(self, body: dict[str, Any]) -> web.Response:
        """The answer to any request but a generation."""
        self.version = body.get("weight_version", self.version)
        return web.json_response({"success": True, "tp_size": 1, "max_req_input_len": 2**20})

    async def generate(self, body: dict[str, Any]) -> dict[str, Any]:
        version = self.version
        sampling = body["sampling_params"]
        async with self.device:
            await asyncio.sleep(self.seconds_per_request)
        self.served += 1
        rows = [[-5.5, (sampling.get("sampling_seed", 0) + i) % 90, None] for i in range(sampling["max_new_tokens"])]
        meta = {"output_token_logprobs": rows, "finish_reason": {"type": "stop"}, "weight_version": version}
        return {"meta_info": meta}


class Canned(StandIn):
    """Answers at once with one prepared reply, so that even long ones cost the benchmark's machine nearly nothing."""

    async def handle(self, request: web.Request) -> web.Response:
        if request.match_info["path"] != "generate":
            return await super().handle(request)
        tokens = (await request.json())["sampling_params"]["max_new_tokens"]
        return web.Response(body=_canned_reply(tokens, self.version))


@functools.cache
def _canned_reply(tokens: int, version: str) -> bytes:
    """With logprobs of as many digits as SGLang's."""
    rng = np.random.default_rng(0)
    logprobs = (-rng.exponential(size=tokens).astype(np.float32)).tolist()
    ids = rng.integers(90, size=tokens).tolist()
    rows = [[logprob, token, None] for logprob, token in zip(logprobs, ids)]
    meta = {"output_token_logprobs": rows, "finish_reason": {"type": "stop"}, "weight_version": version}
    return json.dumps({"output_ids": ids, "meta_info": meta}, separators=(",", ":")).encode()


async def sync_stand_ins(config: Config, fleet: Remote[Pauses], version: int = 0, only_stale: bool = False) -> None:
    """They load nothing, but learn the version's name."""
    client = WeightClient(config, "", fleet)
    try:
        await client.begin(version, only_stale=only_stale)
        await client.load_folder("")
        await client.finish()
    finally:
        await client.close()


def write_task(folder: Path, model: dict[str, Any], urls: list[str], **rollout: Any) -> Path:
    """A config that trains a random model against stand-ins."""
    if not (folder / "model").exists():
        write_random_model(folder / "model", TINY_CONFIG | model)
        write_byte_tokenizer(folder / "model")
        (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": f"Case {i}"}) + "\n" for i in range(2048)))
    config = {
        "run": {"dir": str(folder / "run")},
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "data": {"train": str(folder / "prompts.jsonl")},
        "environment": {"name": "megatron_rl.benchmarks.stand_in:OneTurn"},
        "rollout": {"servers": urls, "max_logprob_gap": 100.0} | rollout,  # their logprobs are made up
        "sync": {"method": "folder"},
        "checkpoint": {"every": None},
        "tracking": {"samples_every": None},
    }
    file = folder / "config.yaml"
    file.write_text(json.dumps(config))
    return file


class OneTurn:
    """An environment that costs nothing and seldom ties."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    async def start(self) -> Any:
        return self.problem.prompt

    async def step(self, response: Response) -> Outcome:
        return Outcome(response.tokens[0] / 90)


class StandIns:
    async def start(self, count: int, canned: bool = False) -> list[str]:
        self.servers = [Canned() if canned else StandIn() for _ in range(count)]
        return [await server.start() for server in self.servers]

    async def set_delay(self, seconds_per_request: float) -> None:
        for server in self.servers:
            server.seconds_per_request = seconds_per_request
