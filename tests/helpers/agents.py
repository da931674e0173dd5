"""Agents and tool environments, written as users would."""

import asyncio
import contextlib
import functools
import json
import os
import subprocess
import sys
import time

import aiohttp
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from megatron_rl import Outcome

ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}


def client_of(endpoint, **settings):
    return openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, **settings)


def user(text):
    return {"role": "user", "content": text}


async def uses_tools(problem, endpoint, tools=(ADD,)):
    """Streams when the row's answer is odd."""
    client, messages, calls = client_of(endpoint), [user(problem.prompt)], 0
    while True:
        request = {"model": endpoint.model, "messages": messages, "tools": list(tools), "temperature": 0.01}
        if int(problem.answer) % 2:
            state = ChatCompletionStreamState()
            async for chunk in await client.chat.completions.create(**request, stream=True):
                state.handle_chunk(chunk)
            message = state.current_completion_snapshot.choices[0].message
        else:
            message = (await client.chat.completions.create(**request)).choices[0].message
        if not message.tool_calls:
            return {"score": len(message.content) % 3 + calls, "tool_calls": calls}
        messages.append(message.model_dump())
        for call in message.tool_calls:
            calls += 1
            result = str(json.loads(call.function.arguments)["a"] + 1)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def troubled(problem, endpoint):
    kind, client = problem.answer, client_of(endpoint)
    ask = functools.partial(client.chat.completions.create, model="any")
    if kind != "silent":
        await ask(messages=[user(problem.prompt)])
    if kind == "raise":
        raise KeyError(endpoint.api_key)
    if kind == "talkative":
        await ask(messages=[user("again")]), await ask(messages=[user("and again")])
    if kind == "overflows":
        with contextlib.suppress(openai.BadRequestError):
            await ask(messages=[user("x" * 600)])
    await asyncio.sleep(3600 if kind == "hang" else 0)
    time.sleep(3600 if kind == "block" else 0)
    return os._exit(3) if kind == "exit" else "1" if kind == "text" else 1.0


def in_another_interpreter(problem, endpoint):
    program = (
        "import json, os, urllib.request as r\n"
        "body = json.dumps({'messages': [{'role': 'user', 'content': 'Hi'}]}).encode()\n"
        "headers = {'Authorization': 'Bearer ' + os.environ['KEY']}\n"
        "print(json.load(r.urlopen(r.Request(os.environ['URL'] + '/chat/completions', body, headers)))['object'])"
    )
    environment = os.environ | {"URL": endpoint.base_url, "KEY": endpoint.api_key}
    return float(
        subprocess.check_output([sys.executable, "-S", "-c", program], env=environment) == b"chat.completion\n"
    )


class Meeting:
    """No episode goes on before all have had their first reply."""

    arrived, everyone = 0, asyncio.Event()


async def meets(problem, endpoint, size):
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {endpoint.api_key}"}) as session:
        await session.post(
            f"{endpoint.base_url}/chat/completions", json={"messages": [user("Hi")]}, raise_for_status=True
        )
    Meeting.arrived += 1
    if Meeting.arrived == size:
        Meeting.everyone.set()
    await Meeting.everyone.wait()
    return 1.0


class WithTools:
    def __init__(self, problem):
        self.problem, self.tool_schemas = problem, [ADD]

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        results = [call.result(call.error or f"{call.arguments['a'] + 1}<|end|>") for call in response.tool_calls]
        return Outcome(0.0, results, done=False) if results else Outcome(1.0)


class Searches:
    def __init__(self, problem):
        self.problem = problem

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        return Outcome(0.0, "<found>7<|end|></found>", done=response.stop_string is None, inline=True)
