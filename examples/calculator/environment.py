"""An environment with a tool: the model may call a calculator, and is paid for the right number at the end."""

import re

from megatron_rl import Outcome, Problem, Response, ToolCall


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: A factor.
        b: A factor.
    """
    return a * b


def run(call: ToolCall) -> str:
    """What the model should hear, be it the result or what was wrong with its call."""
    if call.error:
        return f"Error: {call.error}"
    if set(call.arguments) != {"a", "b"} or not all(isinstance(value, int) for value in call.arguments.values()):
        return "Error: give the whole numbers a and b"
    return str(multiply(**call.arguments))


class Calculator:
    tool_schemas = [multiply]

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    async def start(self) -> str:
        return str(self.problem.prompt)

    async def step(self, response: Response) -> Outcome:
        if response.tool_calls:
            return Outcome(0.0, [call.result(run(call)) for call in response.tool_calls], done=False)
        return Outcome(float(re.findall(r"\d+", response.text)[-1:] == [self.problem.answer]))
