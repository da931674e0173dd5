"""Rewards, environments and a loss, written as users of each convention would."""

import asyncio
import os
import subprocess
import time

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
    return {"nan": float("nan"), "text": "1.0", "none": None}.get(answer, letters(response))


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
