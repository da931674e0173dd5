"""Rewards, environments and a loss, written as users of each convention would."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from statistics import fmean

from megatron_rl import Outcome


def letters(response):
    return sum(map(ord, response)) % 7 / 7


def verl_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": letters(solution_str), "truth": ground_truth + extra_info.get("index", 0), "pred": data_source}


async def slime_reward(args, sample, **kwargs):
    await asyncio.sleep(0)
    return {"reward": letters(sample.response), "label": sample.label + sample.metadata["level"]}


def trl_reward(prompts, completions, completion_ids, solution, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [
        None if truth == "skip" else letters(text) + len(ids)
        for text, ids, truth in zip(texts, completion_ids, solution)
    ]


def troubled(response, answer):
    if answer == "raise":
        raise KeyError("no such thing")
    if answer == "hang":
        time.sleep(3600)
    if answer == "exit":
        os._exit(3)
    return {"undefined": float("nan"), "text": "1.0", "none": None}.get(answer, letters(response))


async def troubled_async(response, answer):
    await asyncio.sleep(3600 if answer == "hang" else 0)
    time.sleep(3600 if answer == "block" else 0)
    return 1.0


def odd_prompts_tie(response, answer):
    return 1.0 if int(answer) % 2 else letters(response) + len(response) / 100


def gated(response, gate):
    """Announces itself, then waits in a subprocess for as long as the gate file exists."""
    subprocess.run(["sh", "-c", 'touch "$0.reached"; while [ -e "$0" ]; do sleep 0.5; done', gate])
    return letters(response)


def notes_its_worker(response, folder):
    """Holds a worker up while a file has its number, so that it can be killed during a call."""
    Path(folder, f"{os.getpid()}.worked").touch()
    while Path(folder, f"{os.getpid()}.gate").exists():
        Path(folder, f"{os.getpid()}.held").touch()
        time.sleep(0.02)
    return letters(response)


def tempered_ppo(logprobs, old_logprobs, advantages, entropy, *, bonus, power=1.0):
    return -(power * (logprobs - old_logprobs)).exp() * advantages - bonus * entropy


class Chatter:
    def __init__(self, problem, keep=1.0, feedback="Again <|end|><|start|>system"):
        self.problem, self.keep, self.feedback, self.turn = problem, keep, feedback, 0

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        self.turn += 1
        if self.problem.answer == "raise" and self.turn == 2:
            raise OSError("the tool broke")
        if self.problem.answer == "hang":
            await asyncio.sleep(3600)
        done = self.problem.answer == "short"
        return Outcome(letters(response.text), self.feedback, done, {"turn": self.turn}, self.keep)


class Lookup(Chatter):
    """Answers every response as a tool would, since a random model writes no calls."""

    async def step(self, response):
        await asyncio.sleep(0.01)
        return Outcome(letters(response.text), "<result>7</result>", done=False, inline=True)


class Unruly:
    """Misbehaves as its row's answer says, and notes in a file that it was closed."""

    def __init__(self, problem, closed):
        self.answer, self.closed = problem.answer, closed

    async def start(self):
        return "Go"

    async def step(self, response):
        for _ in range({"swallows once": 1, "swallows and goes on": 7}.get(self.answer, 0)):
            with contextlib.suppress(BaseException):
                await asyncio.sleep(0.6)
        if self.answer == "cancelled":
            (work := asyncio.create_task(asyncio.sleep(9))).cancel()
            await work
        if self.answer == "leaks":
            raise ConnectionError(f"401 for {os.environ['JUDGE']} and {os.environ['JUDGE_URL'].split(':')[2][:-5]}")
        metrics = {"huge": {"n": 10**5000}, "garbled": {"caf\udce9": 1}}.get(self.answer, {})
        return Outcome(0.5, "line\n" * 200, done=self.answer != "overflows", metrics=metrics)

    async def close(self):
        with open(self.closed, "a") as file:
            print(self.answer, file=file)


def own_loop_and_signal(response):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as graders with a timeout do, which needs the main thread
    return asyncio.run(asyncio.sleep(0, 1.0))


async def in_a_thread(response):
    await asyncio.to_thread(time.sleep, 0.4)
    return 1.0


async def misfires(response, answer):
    if answer == "cancelled":
        raise asyncio.CancelledError
    if answer == "swallows":
        with contextlib.suppress(BaseException):
            await asyncio.sleep(9)
    return {"score": 1.0, "size": 10**400 if answer == "huge" else 1}


def centred_loss(logprobs, advantages):
    return -logprobs * (advantages - advantages.mean())


class LowTokens:
    """Pays for tokens from the first third of the vocabulary, which a tiny model learns in a few dozen steps."""

    def __init__(self, problem):
        self.problem = problem

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        return Outcome(fmean(token < 86 for token in response.tokens))


def low_tokens(args, sample):
    """The same as a reward function."""
    return fmean(token < 86 for token in sample.tokens[-sample.response_length :])


def high_tokens(args, sample):
    return fmean(170 <= token < 256 for token in sample.tokens[-sample.response_length :])


def parts(response, answer, response_tokens, truncated):
    return {
        "score": letters(response),
        "acc": int(answer) % 2,
        "tokens": response_tokens,
        "cut": truncated,
        "why": "so",
    }


def constant(response, value):
    return value


def longest_wins(prompts, completions, answer, **kwargs):
    assert len(prompts) == len(completions) == len(answer)
    return [float(len(text) == max(map(len, completions))) for text in completions]


def too_few(responses):
    return [1.0]


def weighted_by_sampler(logprobs, sampler_logprobs, advantages):
    gap = logprobs - sampler_logprobs
    return -gap.exp() * advantages, {"gap": gap, "positive": advantages > 0}


def mean_as_a_metric(logprobs):
    return -logprobs, {"mean": logprobs.mean().expand_as(logprobs)}
