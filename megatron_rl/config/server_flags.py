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
    "--admin-api-key": "the environment variable SGLANG_ADMIN_API_KEY",
    "--api-key": "the environment variable SGLANG_ADMIN_API_KEY",
}
REPLICA_FLAGS = ("--dp-size", "--data-parallel-size")
ATTENTION_REPLICA_FLAGS = ("--attn-dp-size", "--attention-data-parallel-size")
EXPERT_FLAGS = ("--ep-size", "--expert-parallel-size")
MEETING_FLAGS = ("--nnodes", "--node-rank", "--dist-init-addr", "--nccl-init-addr")
PIPELINE_FLAGS = ("--pp-size", "--pipeline-parallel-size")
# SGLang numbers a server's ranks in a weight sync by their tensor rank alone, so any others would collide.
NO_PIPELINE = "since weights reach only a server's tensor ranks; raise server.tensor, which may span nodes"
NO_REPLICAS = (
    "since weights would reach only one replica; use server.count for more servers, "
    "or --attn-dp-size for data-parallel attention"
)
STATE_RATIO_FLAG = "--mamba-full-memory-ratio"


def flag_value(arguments: Arguments, flag: str) -> str | None:
    """The last value given for `flag`, which is empty for a switch."""
    values = [value for given, value in _flags(arguments) if _stands_for(given, flag)]
    return values[-1] if values else None


def attention_replicas(arguments: Arguments) -> int:
    """Into how many groups data-parallel attention divides a server's ranks."""
    return _size(arguments, ATTENTION_REPLICA_FLAGS)


def expert_ranks(arguments: Arguments) -> int:
    return _size(arguments, EXPERT_FLAGS)


def flag_problems(arguments: Arguments) -> Iterator[str]:
    for given, value in _flags(arguments):
        if " " in given:
            yield f"{given.split()[0]} and its value must be two items; put a comma between them"
        elif own := next((flag for flag in OWN_FLAGS if _stands_for(given, flag)), None):
            yield f"{given} is set by the job; use {OWN_FLAGS[own]}"
        elif given == "--enable-dp-attention":
            yield f"SGLang no longer has {given}; use --attn-dp-size N in place of it and of --dp-size N"
        elif value != "1" and _stands_for(given, *PIPELINE_FLAGS):
            yield f"{given} is not supported, {NO_PIPELINE}"
        elif value != "1" and _stands_for(given, *REPLICA_FLAGS):
            yield f"{given} is not supported, {NO_REPLICAS}"
        elif (value != "1" and _stands_for(given, "--nnodes")) or (value != "0" and _stands_for(given, "--node-rank")):
            yield f"{given} is set by the job; use server.nodes"
        elif _stands_for(given, *REPLICA_FLAGS, *ATTENTION_REPLICA_FLAGS, *EXPERT_FLAGS) and not _is_size(value):
            yield f"{given} needs a whole number, such as 8"
        elif _stands_for(given, "--mem-fraction-static") and not re.fullmatch(r"0?\.\d+|1(\.0*)?", value):
            yield f"{given} needs a share of the card, such as 0.7"
        elif _stands_for(given, STATE_RATIO_FLAG) and not re.fullmatch(r"\d*\.?\d+", value):
            yield f"{given} needs a number, such as 0.9"


def _stands_for(given: str, *flags: str) -> bool:
    return any(flag.startswith(given) for flag in flags)  # SGLang takes abbreviations


def _is_size(value: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]{0,5}", value))


def _size(arguments: Arguments, flags: tuple[str, ...]) -> int:
    """A value that is no size counts as 1 here, and `flag_problems` reports it."""
    values = [value for given, value in _flags(arguments) if _stands_for(given, *flags)]
    return int(values[-1]) if values and _is_size(values[-1]) else 1


def _flags(arguments: Arguments) -> Iterator[tuple[str, str]]:
    words = [str(argument) for argument in arguments]
    for word, following in zip(words, [*words[1:], ""]):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            yield flag, value if equals or following.startswith("--") else following
