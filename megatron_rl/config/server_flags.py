"""Reads `server.args` as SGLang will, and knows the flags that a job cannot work with."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

type Arguments = Sequence[str | int | float]

# The job sets these itself; the value says what to use in their place.
OWN_FLAGS = {
    "--model-path": "model.path",
    "--port": "rollout.servers",
    "--host": "rollout.servers",
    "--tp-size": "server.tensor",
    "--tensor-parallel-size": "server.tensor",
    "--base-gpu-id": "CUDA_VISIBLE_DEVICES",
    "--admin-api-key": "the environment variable SGLANG_ADMIN_API_KEY",
    "--api-key": "the environment variable SGLANG_ADMIN_API_KEY",
    "--enable-lora": "model.lora",
    "--max-lora-rank": "model.lora.rank",
    "--lora-target-modules": "model.lora.targets",
    "--lora-paths": "model.lora.init",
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
FRACTION_FLAG = "--mem-fraction-static"
FILE_FLAG = "--config"
SPECULATION_FLAG = "--speculative-algorithm"
MASK_FLAG = "--sampling-mask-max-tokens"
USUAL_MASK_TOKENS = 4096
_SUFFIXES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


class Harm(NamedTuple):
    """What goes wrong under a flag that SGLang itself accepts."""

    why: str
    harmless_values: tuple[str | float, ...] = ()


_QUANTISES = "quantises the servers' weights, which a sync then cannot replace; remove it"
_NO_SYNC = "keeps weights in a form that a sync cannot replace; remove it"
_OTHER_MODEL = "would make the servers run another model than the trainer's"
_OTHER_DISTRIBUTION = "would make the servers sample from another distribution than the one that is trained"
_OLD_CACHE = "keeps keys and values outside the server, where they outlive the weights that made them; remove it"
_NO_GENERATION = "starts a server that does not generate whole responses; remove it"
_PLAIN_HTTP = "makes the servers speak TLS, and the job reaches its own over plain HTTP; remove it"
_EXACT_LOADERS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered", "dummy")
HARMFUL_FLAGS = {
    "--quantization": Harm(_QUANTISES, ("unquant",)),
    "--quantize-and-serve": Harm(_QUANTISES),
    "--modelopt-quant": Harm(_QUANTISES),
    "--modelopt-checkpoint-restore-path": Harm(_QUANTISES),
    "--rl-quant-profile": Harm(_QUANTISES),
    "--kt-weight-path": Harm(_QUANTISES),
    "--load-format": Harm("would not load the weights of model.path as they are; remove it", _EXACT_LOADERS),
    "--weight-cache-mode": Harm(_NO_SYNC, ("off",)),
    "--enable-paged-experts": Harm(_NO_SYNC),
    "--enable-cp-decode-attn-tp": Harm(_NO_SYNC),
    "--enable-nvidia-megakernel": Harm(_NO_SYNC),
    "--enable-amd-monokernel": Harm(_NO_SYNC),
    "--dense-dwdp-size": Harm(_NO_SYNC, (1,)),
    "--kda-dwdp-size": Harm(_NO_SYNC, (1,)),
    "--json-model-override-args": Harm(f"{_OTHER_MODEL}; use model.overrides, which reaches both", ("{}",)),
    "--decrypted-config-file": Harm(f"{_OTHER_MODEL}; use model.overrides, which reaches both"),
    "--training-free-loop": Harm(f"{_OTHER_MODEL}; remove it"),
    "--preferred-sampling-params": Harm(f"{_OTHER_DISTRIBUTION}; use rollout.temperature, top_p and top_k", ("{}",)),
    "--enable-watermark": Harm(f"{_OTHER_DISTRIBUTION}; remove it"),
    "--speculative-accept-threshold-single": Harm(f"{_OTHER_DISTRIBUTION}; remove it", (1,)),
    "--speculative-accept-threshold-acc": Harm(f"{_OTHER_DISTRIBUTION}; remove it", (1,)),
    "--dllm-algorithm": Harm(f"{_OTHER_DISTRIBUTION}; remove it"),
    "--allow-auto-truncate": Harm("lets a server cut a prompt that the trainer sees whole; use data.max_prompt_tokens"),
    "--hicache-storage-backend": Harm(_OLD_CACHE),
    "--enable-lmcache": Harm(_OLD_CACHE),
    "--enable-flexkv": Harm(_OLD_CACHE),
    "--enable-unified-cache-external-linker": Harm(_OLD_CACHE),
    "--is-embedding": Harm(_NO_GENERATION),
    "--encoder-only": Harm(_NO_GENERATION),
    "--enable-mis": Harm(_NO_GENERATION),
    "--prefill-only-disable-kv-cache": Harm(_NO_GENERATION),
    "--disaggregation-mode": Harm(_NO_GENERATION, ("null",)),
    "--gated-launch-port": Harm("makes a server wait for a signal that the job never sends; remove it"),
    "--ssl-keyfile": Harm(_PLAIN_HTTP),
    "--ssl-certfile": Harm(_PLAIN_HTTP),
    "--gpu-id-step": Harm("would move a server onto the GPUs of others; remove it", (1,)),
    "--delete-ckpt-after-loading": Harm("would delete the folder of model.path; remove it"),
}

# No sync reaches a teacher, and it samples nothing, so only a few of the flags above concern it.
TEACHERS_OWN_FLAGS = OWN_FLAGS | {
    "--model-path": "teacher",
    "--port": "a teacher at a URL",
    "--host": "a teacher at a URL",
    "--tp-size": "tensor",
    "--tensor-parallel-size": "tensor",
    "--base-gpu-id": "node",
    **dict.fromkeys(("--enable-lora", "--max-lora-rank", "--lora-target-modules", "--lora-paths"), "a merged model"),
}
HARMFUL_TO_A_TEACHER = {
    flag: harm for flag, harm in HARMFUL_FLAGS.items() if harm.why in (_NO_GENERATION, _PLAIN_HTTP)
} | {
    "--load-format": Harm("would not load the teacher's weights; remove it", _EXACT_LOADERS[:-1]),
    "--allow-auto-truncate": Harm("lets the teacher cut a sequence that it must score whole; remove it"),
    "--delete-ckpt-after-loading": Harm("would delete the teacher's folder; remove it"),
    "--gated-launch-port": HARMFUL_FLAGS["--gated-launch-port"],
    "--gpu-id-step": HARMFUL_FLAGS["--gpu-id-step"],
}


def flag_value(arguments: Arguments, *spellings: str, with_file: bool = True) -> str | None:
    """The last value given for a flag, which is empty for a switch."""
    flags = _flags(arguments) if with_file else _listed_flags(arguments)
    values = [value for given, value in flags if _stands_for(given, *spellings)]
    return values[-1] if values else None


def flag_number(arguments: Arguments, flag: str, with_file: bool = True) -> float | None:
    """None also for a value that is no number, which SGLang's parser reports."""
    return _number(flag_value(arguments, flag, with_file=with_file) or "")


def attention_replicas(arguments: Arguments) -> int:
    """Into how many groups data-parallel attention divides a server's ranks."""
    return _size(arguments, ATTENTION_REPLICA_FLAGS)


def expert_ranks(arguments: Arguments) -> int:
    return _size(arguments, EXPERT_FLAGS)


def truncation_problem(top_k: int, speculation: str | None, mask_tokens: float | None) -> str | None:
    """Why servers with these two flags could not report the tokens that they keep under this top-k."""
    if (speculation or "NONE").upper() != "NONE":
        return (
            f"{SPECULATION_FLAG} keeps SGLang from reporting the tokens that rollout.top_p and top_k kept, and without "
            "them the gradient is biased; remove the flag, or those two"
        )
    if 2 * top_k > (mask_tokens or USUAL_MASK_TOKENS):  # a request is aborted if ties at the cut-off exceed the limit
        return (
            f"a top-k of {top_k} needs {MASK_FLAG} {2 * top_k}, since SGLang also reports the ties at its cut-off; "
            "give the servers that flag, or lower or remove rollout.top_k"
        )
    return None


def teacher_flag_problems(arguments: Arguments) -> Iterator[str]:
    yield from _file_problems(arguments)
    for given, value in _flags(arguments):
        if problem := _listed_problem(given, value, TEACHERS_OWN_FLAGS, HARMFUL_TO_A_TEACHER):
            yield problem
        elif value != "1" and _stands_for(given, *PIPELINE_FLAGS, *REPLICA_FLAGS, *MEETING_FLAGS):
            yield f"{given} would take GPUs that are not the teacher's; raise its tensor, or give a teacher's URLs"


def flag_problems(arguments: Arguments) -> Iterator[str]:
    """What the job cannot work with. Spelling, types and choices are for SGLang's own parser to judge."""
    yield from _file_problems(arguments)
    for given, value in _flags(arguments):
        number = _number(value)
        if problem := _listed_problem(given, value, OWN_FLAGS, HARMFUL_FLAGS):
            yield problem
        elif value != "1" and _stands_for(given, *PIPELINE_FLAGS):
            yield f"{given} is not supported, {NO_PIPELINE}"
        elif value != "1" and _stands_for(given, *REPLICA_FLAGS):
            yield f"{given} is not supported, {NO_REPLICAS}"
        elif (value != "1" and _stands_for(given, "--nnodes")) or (value != "0" and _stands_for(given, "--node-rank")):
            yield f"{given} is set by the job; use server.nodes"
        elif _stands_for(given, *ATTENTION_REPLICA_FLAGS, *EXPERT_FLAGS) and not _is_size(value):
            yield f"{given} needs a whole number, such as 8"
        elif _stands_for(given, FRACTION_FLAG) and not 0 < (number or 0) <= 1:
            yield f"{given} needs a share of the card, such as 0.7"
        elif _stands_for(given, STATE_RATIO_FLAG) and (number or 0) <= 0:
            yield f"{given} needs a number above 0, such as 0.9"


def _listed_problem(given: str, value: str, reserved_flags: dict[str, str], harms: dict[str, Harm]) -> str | None:
    if " " in given:
        return f"{given.split()[0]} and its value must be two items; put a comma between them"
    if reserved := next((flag for flag in reserved_flags if _stands_for(given, flag)), None):
        return f"{given} is set by the job; use {reserved_flags[reserved]}"
    harm = next((harm for flag, harm in harms.items() if _stands_for(given, flag)), None)
    if harm and value not in harm.harmless_values and _number(value) not in harm.harmless_values:
        return f"{given} {harm.why}"
    return None


def _file_problems(arguments: Arguments) -> Iterator[str]:
    for given, path in _listed_flags(arguments):
        if not _stands_for(given, FILE_FLAG):
            continue
        if FILE_FLAG not in arguments:
            yield f"SGLang ignores a file that is given in this way; write [{FILE_FLAG}, {path}]"
        elif _file_flags(path) is None:
            yield f"{FILE_FLAG} needs a YAML file of flags and their values, and {path!r} cannot be read as one"


def _stands_for(given: str, *flags: str) -> bool:
    return any(flag.startswith(given) for flag in flags)  # SGLang takes abbreviations


def _number(value: str) -> float | None:
    """SGLang takes counts of tokens such as 32k and 32Ki too."""
    match = re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)(k|[MGT]|[KMGT]i|)", value.strip())
    return float(match[1]) * _SUFFIXES[match[2]] if match else None


def _is_size(value: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]{0,5}", value))


def _size(arguments: Arguments, flags: tuple[str, ...]) -> int:
    """A value that is no size counts as 1 here, and `flag_problems` reports it."""
    value = flag_value(arguments, *flags) or ""
    return int(value) if _is_size(value) else 1


def _flags(arguments: Arguments) -> list[tuple[str, str]]:
    """Those of a --config file come first, so that the others win."""
    listed = list(_listed_flags(arguments))
    in_files = [pair for given, path in listed if given == FILE_FLAG for pair in _file_flags(path) or ()]
    return in_files + listed


def _listed_flags(arguments: Arguments) -> Iterator[tuple[str, str]]:
    words = [str(argument) for argument in arguments]
    for word, following in zip(words, [*words[1:], ""]):
        if word.startswith("--") and word != "--":
            flag, equals, value = word.partition("=")
            yield flag, value if equals or following.startswith("--") else following


def _file_flags(path: str) -> list[tuple[str, str]] | None:
    try:
        return _parse_file(Path(path).read_text())
    except (OSError, ValueError, yaml.YAMLError):
        return None


@functools.lru_cache(maxsize=4)  # a plan asks very often
def _parse_file(text: str) -> list[tuple[str, str]] | None:
    values = yaml.safe_load(text) or {}
    if not isinstance(values, dict):
        return None
    flags = []
    for key, value in values.items():
        if value is True:
            flags.append((f"--{key}", ""))
        elif isinstance(value, dict):
            flags.append((f"--{key}", json.dumps(value, default=str)))
        elif value is not False and value != []:
            flags.append((f"--{key}", str(value)))
    return flags
