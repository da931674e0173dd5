"""Plays one task of a verifiers taskset on this machine, in verifiers' own Python:  play.py TASKSET INDEX"""

import asyncio
import itertools
import os
import sys

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


async def play(taskset: str, index: int) -> float:
    # Without the runtime and the client's URL, verifiers would use its makers' cloud.
    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    environment = load_environment(resolve_env_config({"taskset": {"id": taskset}, "agent": agent}))
    client = EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    task = next(itertools.islice(environment.taskset, index, None))
    async with environment.serving():
        episode = await environment.run_episode(task, ModelContext("policy", client))
    if not episode.ok:
        sys.exit(f"the episode failed: {[episode.errors, *(trace.errors for trace in episode.traces)]}")
    return sum(trace.reward for trace in episode.traces)


if __name__ == "__main__":
    print(asyncio.run(play(sys.argv[1], int(sys.argv[2]))))
