"""An agent on the official OpenAI client. It has the model work a sum out, and then asks for the result."""

import re
from typing import Any

from openai import AsyncOpenAI

from megatron_rl import Endpoint, Problem


async def solve(problem: Problem, endpoint: Endpoint) -> dict[str, float]:
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        messages: list[Any] = [{"role": "user", "content": problem.prompt}]
        first = await client.chat.completions.create(model=endpoint.model, messages=messages)
        messages += [first.choices[0].message, {"role": "user", "content": "So what is the result?"}]
        second = await client.chat.completions.create(model=endpoint.model, messages=messages)
    numbers = re.findall(r"\d+", second.choices[0].message.content or "")
    is_finished = second.choices[0].finish_reason == "stop"
    return {"score": float(is_finished and numbers[-1:] == [problem.answer]), "finished": is_finished}
