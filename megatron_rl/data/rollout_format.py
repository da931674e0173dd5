"""One line of a rollout file: its writer and its reader. Every line that a release has written must stay readable."""

import json
from typing import Any

import numpy as np

from megatron_rl.data.trajectory import Recorder, Trajectory
from megatron_rl.data.values import as_vector, is_number, token_ids
from megatron_rl.runtime.errors import InputError, excerpt

# Each key of a turn that holds one number for each response token, and the name of the column that it becomes.
# Only "logprobs" is required. A loss can take any of the others by its column's name.
COLUMN_KEYS = {"logprobs": "sampler_logprobs"}
# So many turns spell their prompt out, which is easy on other programs. Later ones give only what is new in it.
TURNS_WITH_WHOLE_PROMPTS = 4


def optional_columns() -> dict[str, str]:
    """The columns that a file may leave out, each with its key."""
    return {name: key for key, name in COLUMN_KEYS.items() if key != "logprobs"}


def write_line(trajectory: Trajectory, step: int) -> str:
    turns = []
    for number, (turn, prompt) in enumerate(zip(trajectory.turns, trajectory.prompts())):
        record: dict[str, Any]
        if number < TURNS_WITH_WHOLE_PROMPTS:
            record = {"prompt": prompt.tolist()}
        else:
            record = {"reused": turn.reused, "added": turn.added.tolist()}
        record["response"] = turn.response.tolist()
        record |= {key: turn.columns[name].tolist() for key, name in COLUMN_KEYS.items() if name in turn.columns}
        record |= {"reward": turn.reward, "keep": turn.keep, "truncated": turn.truncated, "version": turn.version}
        turns.append(record)
    return json.dumps({"step": step, "group": trajectory.group, "turns": turns, "metrics": trajectory.metrics}) + "\n"


def read_line(record: dict[str, Any], vocab_size: int) -> tuple[int, Trajectory]:
    """From a parsed line to its step and its trajectory."""
    step, group, turns, metrics = (record.get(key) for key in ("step", "group", "turns", "metrics"))
    if type(step) is not int or step < 1:
        raise InputError(f"step must be a whole number from 1, not {excerpt(step)}")
    if type(group) not in (str, int):
        raise InputError(f"group must be a string or a whole number, not {excerpt(group)}")
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise InputError("turns must be a list of one or more objects")
    trajectory = Trajectory(str(group))
    if isinstance(metrics, dict):
        trajectory.metrics = {name: value for name, value in metrics.items() if is_number(value)}
    recorder = Recorder(trajectory)
    for number, turn in enumerate(turns):
        _read_turn(turn, f"turns[{number}]", vocab_size, recorder)
    return step, trajectory


def _read_turn(record: dict[str, Any], where: str, vocab_size: int, recorder: Recorder) -> None:
    prompt_keys = ["reused", "added"] if "prompt" not in record and "reused" in record else ["prompt"]
    if missing := [key for key in (*prompt_keys, "response", "logprobs", "reward") if key not in record]:
        raise InputError(f"{where} lacks {', '.join(missing)}")
    prompt = _read_prompt(record, where, vocab_size, recorder.context)
    response = token_ids(record["response"], f"{where}.response", vocab_size)
    columns = {
        name: _read_column(record[key], f"{where}.{key}", len(response))
        for key, name in COLUMN_KEYS.items()
        if key in record
    }
    if not is_number(record["reward"]):
        raise InputError(f"{where}.reward must be a finite number, not {excerpt(record['reward'])}")
    if not isinstance(keep := record.get("keep", True), bool):
        raise InputError(f"{where}.keep must be true or false, not {excerpt(keep)}")
    turn = recorder.record(prompt, response, columns, float(record["reward"]))
    turn.keep, turn.truncated = keep, record.get("truncated") is True
    if type(record.get("version")) is int:
        turn.version = record["version"]


def _read_prompt(record: dict[str, Any], where: str, vocab_size: int, context: np.ndarray) -> np.ndarray:
    if "prompt" in record:
        return token_ids(record["prompt"], f"{where}.prompt", vocab_size)
    reused = record["reused"]
    if type(reused) is not int or not 0 <= reused <= len(context):
        raise InputError(
            f"{where}.reused must be a whole number from 0 to {len(context)}, which is how many tokens the prompt and "
            f"response of the turn before it have, not {excerpt(reused)}"
        )
    if reused and record["added"] == []:
        return context[:reused]
    return np.concatenate([context[:reused], token_ids(record["added"], f"{where}.added", vocab_size)])


def _read_column(values: Any, name: str, length: int) -> np.ndarray:
    column = as_vector(values, "iuf")
    if column is None or len(column) != length or not (np.abs(column) < 1e38).all():
        raise InputError(f"{name} must hold {length} finite numbers, one for each response token")
    return column.astype(np.float32)
