"""Plays tasks of a verifiers taskset on this machine, in verifiers' own Python:  play.py TASKSET

Each line of its input asks for an episode, and each line of its output reports one. It ends when its input does.
"""

import asyncio
import itertools
import json
import os
import sys
from typing import Any, TextIO

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


async def reward_of(environment: Any, request: dict[str, Any]) -> float:
    task = next(itertools.islice(environment.taskset, request["index"], None))
    variable = f"API_KEY_{request['name']}"  # verifiers takes a key only from a variable
    os.environ[variable] = request["key"]
    try:
        client = EvalClientConfig(base_url=request["url"], api_key_var=variable)
        episode = await environment.run_episode(task, ModelContext("policy", client))
    finally:
        del os.environ[variable]
    if not episode.ok:
        raise RuntimeError(f"the episode failed: {[episode.errors, *(trace.errors for trace in episode.traces)]}")
    return float(sum(trace.reward for trace in episode.traces))


async def answer(environment: Any, request: dict[str, Any], replies: TextIO) -> None:
    result: dict[str, Any] = {"name": request["name"]}
    try:
        result["reward"] = await reward_of(environment, request)
    except Exception as error:
        result["error"] = repr(error)[:2000]
    print(json.dumps(result), file=replies, flush=True)


async def serve(taskset: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a taskset prints goes to the log
    # Without the runtime and the client's URL, verifiers would use its makers' cloud.
    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    environment = load_environment(resolve_env_config({"taskset": {"id": taskset}, "agent": agent}))
    async with environment.serving(), asyncio.TaskGroup() as episodes:
        while line := await asyncio.to_thread(sys.stdin.readline):
            episodes.create_task(answer(environment, json.loads(line), replies))


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
