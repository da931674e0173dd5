"""Reads `server.args` as SGLang will, and knows the flags that a job cannot work with."""

import re
from collections.abc import Iterator, Sequence

type Arguments = Sequence[str | int | float]

# The job sets these itself; the value says what to use in their place.
OWN_FLAGS = {
    "--model-path": "model.path",
    "--port": "rollout.servers",
    "--host": "rollout.servers",
    "--tp-size": "server.tensor",
    "--tensor-parallel-size": "server.tensor",
    "--dp-size": "server.count",
    "--data-parallel-size": "server.count",
    "--admin-api-key": "the environment variable SGLANG_ADMIN_API_KEY",
    "--api-key": "the environment variable SGLANG_ADMIN_API_KEY",
}
# Above 1, these give a server ranks that have no GPU set aside and that no weight sync reaches.
WIDENING_FLAGS = ("--pp-size", "--pipeline-parallel-size", "--nnodes")
STATE_RATIO_FLAG = "--mamba-full-memory-ratio"


def flag_value(arguments: Arguments, flag: str) -> str | None:
    """The last value given for `flag`, which is empty for a switch."""
    values = [value for given, value in _flags(arguments) if _stands_for(given, flag)]
    return values[-1] if values else None


def flag_problems(arguments: Arguments) -> Iterator[str]:
    for given, value in _flags(arguments):
        if " " in given:
            yield f"{given.split()[0]} and its value must be two items; put a comma between them"
        elif own := next((flag for flag in OWN_FLAGS if _stands_for(given, flag)), None):
            yield f"{given} is set by the job; use {OWN_FLAGS[own]}"
        elif value != "1" and any(_stands_for(given, flag) for flag in WIDENING_FLAGS):
            yield f"{given} is not supported, since weights reach only a server's tensor ranks; use server.tensor"
        elif _stands_for(given, "--mem-fraction-static") and not re.fullmatch(r"0?\.\d+|1(\.0*)?", value):
            yield f"{given} needs a share of the card, such as 0.7"
        elif _stands_for(given, STATE_RATIO_FLAG) and not re.fullmatch(r"\d*\.?\d+", value):
            yield f"{given} needs a number, such as 0.9"


def _stands_for(given: str, flag: str) -> bool:
    return flag.startswith(given)  # SGLang takes abbreviations


def _flags(arguments: Arguments) -> Iterator[tuple[str, str]]:
    words = [str(argument) for argument in arguments]
    for word, following in zip(words, [*words[1:], ""]):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            yield flag, value if equals or following.startswith("--") else following
