"""Calls a reward function the way its own trainer would. Parameter names tell the conventions apart."""

import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from megatron_rl.errors import InputError, excerpt, suggestion
from megatron_rl.imports import import_object
from megatron_rl.tasks.environment import Outcome, Problem, Response
from megatron_rl.tasks.prompts import MISSING, lookup

BUILT_IN = {"math": "megatron_rl.tasks.math_reward:math_reward"}


@dataclass
class RewardCall:
    problem: Problem
    response: Response
    answer_key: str | None

    def column(self, name: str | None, default: Any = None) -> Any:
        value = lookup(self.problem.row, name) if name else None
        return default if value is MISSING or value is None else value


class RewardFunction:
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        if ":" not in name and name not in BUILT_IN:
            raise InputError(f"{name!r} is neither math nor path/to/file.py:function{suggestion(name, BUILT_IN)}")
        self.function: Callable[..., Any] = import_object(BUILT_IN.get(name, name))
        self.name, self.reward_key = name, settings.get("reward_key")
        self.settings = {key: value for key, value in settings.items() if key != "reward_key"}
        self.parameters = inspect.signature(self.function).parameters
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        self.is_async = inspect.iscoroutinefunction(self.function)
        self.convention = self._convention(list(self.parameters))
        unused = [key for key in self.settings if key not in self.parameters]
        if unused and not self.takes_any and self.convention != "slime":
            raise InputError(f"{name} does not take {', '.join(unused)}; remove that from reward.args")

    def check(self, call: RewardCall) -> None:
        positional, keywords = self._arguments(call)
        try:
            inspect.signature(self.function).bind(*positional, **keywords)
        except TypeError as error:
            raise InputError(
                f"{self.name} looks like a {self.convention} reward, but cannot be called as one ({error}); "
                "supply the value in reward.args or as a column"
            ) from None

    async def __call__(self, call: RewardCall) -> Outcome:
        positional, keywords = self._arguments(call)
        result = self.function(*positional, **keywords)
        if inspect.isawaitable(result):
            result = await result
        if hasattr(result, "tolist"):  # numpy and torch
            result = result.tolist()
        if self.convention == "TRL" or "samples" in self.parameters:
            if not isinstance(result, list | tuple) or len(result) != 1:
                raise ValueError(f"expected a list with one reward for one completion, got {excerpt(result)}")
            if (result := result[0]) is None:
                return Outcome(None)
        return _outcome(result, self.reward_key)

    def _convention(self, names: list[str]) -> str:
        if "solution_str" in names:
            return "verl"
        if "completions" in names or "completion_ids" in names:
            return "TRL"
        if names[1:2] in (["sample"], ["samples"]):
            return "slime"
        if "response" in names:
            return "megatron-rl"
        if {"ground_truth", "data_source"} & set(names) and self.takes_any:
            return "verl"
        raise InputError(
            f"{self.name} takes ({', '.join(names)}), which fits no convention; "
            "name its parameters (response, answer), or as verl, slime or TRL does"
        )

    def _arguments(self, call: RewardCall) -> tuple[list[Any], dict[str, Any]]:
        prompt, text = call.problem.prompt, call.response.text
        if self.convention == "slime":
            sample = SimpleNamespace(
                prompt=prompt,
                response=text,
                label=call.column(call.answer_key),
                metadata=call.column("metadata", {}),
                response_length=len(call.response.tokens),
            )
            return [
                SimpleNamespace(**self.settings, reward_key=self.reward_key),
                [sample] if "samples" in self.parameters else sample,
            ], {}
        if self.convention == "verl":
            offered = {
                "data_source": call.column("data_source"),
                "solution_str": text,
                "ground_truth": call.column(call.answer_key),
                "extra_info": call.column("extra_info", {}),
            }
        elif self.convention == "TRL":
            named = {name: lookup(call.problem.row, name) for name in self.parameters}
            columns = call.problem.row | {name: value for name, value in named.items() if value is not MISSING}
            offered = {name: [value] for name, value in columns.items() if name != "prompt" or name in named} | {
                "prompts": [prompt],
                "completions": [text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]],
                "completion_ids": [call.response.tokens],
                "trainer_state": None,
            }
        else:
            offered = {"prompt": prompt, "response": text, "answer": call.problem.answer, "row": call.problem.row}
        taken = {name: value for name, value in offered.items() if self.takes_any or name in self.parameters}
        return [], taken | self.settings


def _outcome(result: Any, reward_key: str | None) -> Outcome:
    if not isinstance(result, dict):
        return Outcome(_number(result))
    keys = [key for key in (reward_key, "score", "reward") if key in result]
    if not keys:
        raise ValueError(f"the reward's dict needs score or reward, or reward.args.reward_key; it has {list(result)}")
    plain = {str(key): value.item() if getattr(value, "shape", None) == () else value for key, value in result.items()}
    extras = {key: float(value) for key, value in plain.items() if key != keys[0] and isinstance(value, numbers.Real)}
    return Outcome(_number(result[keys[0]]), metrics=extras)


def _number(value: Any) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise ValueError(f"a reward must be a number, not {excerpt(value)}")
    return float(value)
