"""Stand-in servers that inject faults, and the calls that a trainer would make to the rollout process."""

import asyncio
import contextlib
import dataclasses
import threading
from unittest import mock

from aiohttp import web

from megatron_rl.benchmarks.stand_in import StandIn, sync_stand_ins
from megatron_rl.policy.weights.shards import ShardedWeights
from megatron_rl.rollout.service import NeedsWeights
from megatron_rl.runtime.workers import Remote
from megatron_rl.sync.loader_calls import LoaderCalls
from tests.helpers.support import write_lines


class Faulty(StandIn):
    """`faults` are applied to the next replies, one each. `replies` replace them; None never answers."""

    def __init__(self):
        super().__init__()
        self.faults, self.prompts, self.busy, self.busiest, self.frozen = [], [], 0, 0, False
        self.replies, self.reports_load, self.aborted, self.paths, self.info = [], False, set(), [], {}

    async def handle(self, request):
        self.paths.append(request.path)
        while self.frozen:
            await asyncio.sleep(0.05)
        if request.path == "/generate" and self.replies:
            return reply() if (reply := self.replies.pop(0)) else await asyncio.sleep(3600)
        if request.path == "/abort_request":
            self.aborted.add((await request.json())["rid"])
        if request.path == "/server_info" and self.info:
            return web.json_response({"tp_size": 1, "max_req_input_len": 2**20} | self.info)
        if request.path == "/v1/loads" and self.reports_load:
            return web.json_response({"loads": [{"num_running_reqs": self.busy, "num_waiting_reqs": 0}]})
        return await super().handle(request)

    async def generate(self, body):
        self.prompts.append(tuple(body["input_ids"]))
        self.busy += 1
        self.busiest = max(self.busy, self.busiest)
        reply = await super().generate(body)
        self.busy -= 1
        reply["meta_info"] |= self.faults.pop(0) if self.faults else {}
        return reply


def scripted(stand_ins, chat, reply):
    """Has the servers answer `reply(prompt text, seed)` and end their turn, unless the token limit comes first."""

    def answering(stand_in):
        async def generate(body):
            sampling = body["sampling_params"]
            stand_in.prompts.append(tuple(body["input_ids"]))
            whole = chat.encode(reply(chat.decode(body["input_ids"], True), sampling["sampling_seed"]) + "<|end|>")
            rows = [[-5.5, token, None] for token in whole[: sampling["max_new_tokens"]]]
            meta = {"output_token_logprobs": rows, "weight_version": stand_in.version}
            return {"meta_info": meta | {"finish_reason": {"type": "length" if len(rows) < len(whole) else "stop"}}}

        return generate

    for stand_in in stand_ins:
        stand_in.generate = answering(stand_in)


def answered(reply, then=None):
    """A scenario for `with_service`: `then(service)`, by default one step, against servers that follow a script."""

    def scenario(service, stand_ins):
        scripted(stand_ins, service.player.chat, reply)
        return (then or collect)(service)

    return scenario


def hold_back(server, service, text):
    """Requests whose prompt has the text wait for the event that this returns."""
    release, generate = asyncio.Event(), server.generate

    async def held(body):
        if text in service.player.chat.decode(body["input_ids"]):
            await release.wait()
        return await generate(body)

    server.generate = held
    return release


def here(pauses):
    return Remote.here(pauses, asyncio.get_running_loop())


async def sync(service, version, only_stale=False):
    await sync_stand_ins(service.config, here(service.pauses), version, only_stale)


async def collect(service, step=1):
    while isinstance(answer := await service.collect(step), NeedsWeights):
        await sync(service, step - 1, only_stale=True)
    return answer


def task(tmp_path, answers, **changes):
    file = write_lines(
        tmp_path / "troubled.jsonl", [{"prompt": f"Case {answer}", "answer": answer} for answer in answers]
    )
    return {"data": {"train": file, "shuffle": False}} | changes


DIAGNOSES = {"broadcast": "hold different models", "sharded": "has no place for model.layers.0.mlp.down_proj"}


def sync_with_a_wrong_name():
    """Patches under which one tensor travels by a name that SGLang ignores."""
    gather, put = ShardedWeights.gather, LoaderCalls.put

    def wrong(name):
        return name.replace("0.mlp.down_proj", "0.mlp.down")

    def misnamed(bucket):
        return dataclasses.replace(bucket, shapes={wrong(name): shape for name, shape in bucket.shapes.items()})

    def gather_misnamed(*arguments, **keywords):
        return (list(map(misnamed, buckets)) for buckets in gather(*arguments, **keywords))

    def put_misnamed(calls, key, value):
        put(calls, key, [(wrong(name), *rest) for name, *rest in value] if key == "tensors" else value)

    return [
        mock.patch.object(ShardedWeights, "gather", gather_misnamed),
        mock.patch.object(LoaderCalls, "put", put_misnamed),
    ]


@contextlib.contextmanager
def standing_in():
    """A stand-in and its URL, for a whole job or command."""
    loop, server = asyncio.new_event_loop(), Faulty()
    url = loop.run_until_complete(server.start())
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield server, url
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(server.runner.cleanup())
        loop.close()
