"""Task code that uses sandboxes, and a way to find what they leave."""

import random

import psutil

from megatron_rl import Outcome, Sandbox


def marked_sleep():
    mark = f"3600.{random.SystemRandom().randrange(10**12)}"
    return f"sleep {mark}", mark


def sleeping(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", mark]]


class Shell:
    """Runs each response, and pays the number that it prints. It never closes its sandbox."""

    made = []

    def __init__(self, problem):
        self.problem, self.sandbox = problem, Sandbox()
        self.made.append(self.sandbox)

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        done = await self.sandbox.arun(response.text)
        return Outcome(float(done.stdout), done.stdout, done=False)
