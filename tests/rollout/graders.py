"""Rewards and environments whose behaviour the row and the response choose."""

import asyncio
import contextlib
import itertools
import os
import random

import aiohttp

from megatron_rl import Outcome


def exact(response, answer):
    return float(response == answer)


class Graded:
    """The row's `right` and `wrong` are its rewards, and `verdict` names the part that says which it was."""

    def __init__(self, problem):
        self.problem = problem

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        row = {"right": 1.0, "wrong": 0.0, "verdict": "acc"} | self.problem.row
        if response.text in ("skip", "bare"):
            return Outcome(None if response.text == "skip" else 0.0)
        is_right = response.text == self.problem.answer
        parts = {"value": int(response.text)} | ({row["verdict"]: is_right} if row["verdict"] else {})
        return Outcome(row["right" if is_right else "wrong"], metrics=parts)


class Troubled:
    """Misbehaves as the row's answer says."""

    def __init__(self, problem):
        self.problem = problem

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        if self.problem.answer == "raise":
            raise KeyError("no such thing")
        await asyncio.sleep({"hang": 3600, "slow": 1}.get(self.problem.answer, 0.05))
        return Outcome(float(response.tokens[0]), "Again", done=self.problem.answer != "slow")


async def posting_agent(problem, endpoint):
    """Makes three calls, without the official client, which takes seconds to import."""
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {endpoint.api_key}"}) as session:
        for number in range(3):
            request = {"model": endpoint.model, "messages": [{"role": "user", "content": f"{problem.prompt} {number}"}]}
            async with session.post(f"{endpoint.base_url}/chat/completions", json=request) as reply:
                reply.raise_for_status()
    if problem.answer == "exit":
        await asyncio.sleep(0.2)
        os._exit(3)
    await asyncio.sleep(3600 if problem.answer == "hang" else 0)
    return 1.0


class Seeded:
    """Its rewards differ within a group, unless the row's answer asks for a tie or a failure."""

    calls = itertools.count()

    def __init__(self, problem):
        self.problem = problem

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        await asyncio.sleep(response.tokens[0] % 5 / 1000)
        if self.problem.answer.startswith("raise"):
            raise KeyError("no such thing")
        reward = 0.0 if self.problem.answer.startswith("tie") else random.Random(next(self.calls)).random()
        return Outcome(reward, f"Again {next(self.calls)}", done=False)


async def impatient_agent(problem, endpoint):
    """Hangs up on a slow reply, and waits long before it asks again."""
    request = {"model": endpoint.model, "messages": [{"role": "user", "content": problem.prompt}]}
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(0.5)) as session:
        while True:
            with contextlib.suppress(TimeoutError):
                async with session.post(f"{endpoint.base_url}/chat/completions", json=request) as reply:
                    return float(reply.ok)
            await asyncio.sleep(2)
