"""A coding agent. The model works in a sandbox's shell, and hidden tests score the file that it leaves there."""

import asyncio
import re
from typing import Any

from openai import AsyncOpenAI

from megatron_rl import Endpoint, Problem, Sandbox, score_code

RULES = "You work in a shell. Reply with one block of bash. Put your solution in solution.py."
# A small model follows an example better than a rule.
EXAMPLE = [
    {"role": "user", "content": "Write a Python function half(x) that returns x divided by 2."},
    {"role": "assistant", "content": "```bash\necho 'def half(x): return x / 2' > solution.py\n```"},
]
TRIES = "python -c 'import solution'"
MOST_SHOWN = 300


async def solve(problem: Problem, endpoint: Endpoint, commands: int = 2) -> dict[str, Any]:
    messages: list[Any] = [{"role": "system", "content": RULES}, *EXAMPLE, {"role": "user", "content": problem.prompt}]
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        with Sandbox() as sandbox:
            for _ in range(commands):
                reply = (
                    (await client.chat.completions.create(model=endpoint.model, messages=messages)).choices[0].message
                )
                block = re.search(r"```(?:bash|sh)\n(.*?)```", reply.content or "", re.DOTALL)
                ran = await sandbox.arun(["bash"], block[1] if block else f"echo '{RULES}'")
                tried = await sandbox.arun(TRIES)
                if tried.ok:
                    break
                output = (ran.stdout + ran.stderr)[-MOST_SHOWN:] + tried.stderr.strip().rpartition("\n")[2][:MOST_SHOWN]
                messages += [reply, {"role": "user", "content": output or "solution.py cannot be imported."}]
            code = (await sandbox.arun(["cat", "solution.py"])).stdout
    # The tests run in a new sandbox, where nothing else that the model has written can reach them.
    return await asyncio.to_thread(score_code, code, problem.row)
