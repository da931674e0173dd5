"""A prompt file as problems: which columns to use, what a valid row is, and the order of training."""

import contextlib
import functools
import json
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.config.schema import DataConfig
from megatron_rl.errors import InputError, excerpt
from megatron_rl.tasks.environment import Messages, Problem
from megatron_rl.tasks.rows import read_rows

PROMPT_KEYS = ("prompt", "messages", "question", "problem", "input", "query")
ANSWER_KEYS = ("reward_model.ground_truth", "label", "answer", "ground_truth", "final_answer", "solution", "target")
MISSING = object()


@dataclass
class PromptSet:
    prompt_key: str
    answer_key: str | None
    rows: list[bytes] = field(default_factory=list)  # pickled, which takes about as much memory as the file
    overlong: int = 0
    first_overlong: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Problem:
        return self.problem(pickle.loads(self.rows[index]))

    def problem(self, row: dict[str, Any]) -> Problem:
        prompt = lookup(row, self.prompt_key)
        if prompt is MISSING:
            raise InputError(f"the row has no {self.prompt_key}; its columns are {excerpt(list(row))}")
        answer = lookup(row, self.answer_key) if self.answer_key else None
        return Problem(checked_prompt(prompt, self.prompt_key), None if answer is MISSING else _as_text(answer), row)

    def index_at(self, position: int, seed: int, shuffle: bool) -> int:
        """The row that training takes at `position`, counted across epochs."""
        epoch, offset = divmod(position, len(self))
        return int(_permutation(len(self), seed, epoch)[offset]) if shuffle else offset


def load_prompts(
    path: Path, data: DataConfig, needs_answer: bool = False, fits: Callable[[Problem], bool] = lambda _: True
) -> PromptSet:
    """Rows for which `fits` is false are counted and left out."""
    wanted = {key.lower() for key in ([data.prompt_key] if data.prompt_key else PROMPT_KEYS)}
    prompts = None
    for where, row in read_rows(path, lambda cells: any(cell.lower() in wanted for cell in cells)):
        try:
            if prompts is None:
                prompts = _detect_columns(row, data, needs_answer)
            problem = prompts.problem(row)
            if needs_answer and not (isinstance(problem.answer, str) and problem.answer.strip()):
                raise InputError(f"{prompts.answer_key} must be text or a number, not {excerpt(problem.answer)}")
            if fits(problem):
                prompts.rows.append(pickle.dumps(row))
            else:
                prompts.overlong, prompts.first_overlong = prompts.overlong + 1, prompts.first_overlong or where
        except (InputError, RecursionError) as error:
            raise InputError(f"{where}: {error}") from None
    if prompts is None:
        raise InputError(f"{path} has no rows")
    return prompts


def lookup(row: Any, path: str) -> Any:
    """By column name or dotted path, in any letter case. Gives MISSING when there is none."""
    if isinstance(row, list) and path.isdecimal() and int(path) < len(row):
        return row[int(path)]
    if isinstance(row, dict):
        if path in row:
            return row[path]
        for name, value in row.items():
            if name.strip().lower() == path.lower():
                return value
    head, dot, rest = path.partition(".")
    return lookup(lookup(row, head), rest) if dot else MISSING


def checked_prompt(prompt: Any, name: str) -> str | Messages:
    if isinstance(prompt, str) and prompt.startswith("[{") and '"role"' in prompt:
        with contextlib.suppress(ValueError):  # messages in a CSV cell
            prompt = json.loads(prompt)
    if isinstance(prompt, str) and prompt.strip():
        return _encodable(prompt, name)
    if not isinstance(prompt, list) or not prompt:
        raise InputError(f"{name} must be text or a list of messages, not {excerpt(prompt)}")
    for message in prompt:
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InputError(f"each message in {name} needs text under role and content, unlike {excerpt(message)}")
        _encodable(message["content"], name)
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"{name} ends with the assistant's message; remove it, since the model writes that one")
    # Parquet pads messages with the fields that only other messages have.
    return [{key: value for key, value in message.items() if value is not None} for message in prompt]


def _encodable(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds half a surrogate pair at character {error.start}; remove it") from None
    return text


def _detect_columns(row: dict[str, Any], data: DataConfig, needs_answer: bool) -> PromptSet:
    def detect(given: str | None, usual: tuple[str, ...], setting: str, required: bool) -> str | None:
        found = [key for key in ([given] if given else usual) if lookup(row, key) is not MISSING]
        if not found and (required or given):
            looked_for = given or f"any of {', '.join(usual)}"
            raise InputError(f"found no column {looked_for}; set data.{setting} to one of {excerpt(list(row), 200)}")
        return found[0] if found else None

    prompt_key = detect(data.prompt_key, PROMPT_KEYS, "prompt_key", True)
    if not data.prompt_key and prompt_key == "input" and lookup(row, "instruction") is not MISSING:
        raise InputError("either instruction or input could be the prompt; set data.prompt_key")
    return PromptSet(str(prompt_key), detect(data.answer_key, ANSWER_KEYS, "answer_key", needs_answer))


def _as_text(answer: Any) -> Any:
    if isinstance(answer, str):
        return answer.strip()
    if isinstance(answer, bool) or not isinstance(answer, int | float | Decimal):
        return answer
    if isinstance(answer, int):
        return str(answer)
    return format(Decimal(str(answer)).normalize(), "f") if math.isfinite(answer) else None


@functools.lru_cache(maxsize=2)
def _permutation(length: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(length)
