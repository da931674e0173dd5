"""Flags in `server.args` that conflict with the job's other settings or with its model."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from megatron_rl.config.load import Finding
from megatron_rl.config.schema import Config
from megatron_rl.config.server_flags import (
    MASK_FLAG,
    SPECULATION_FLAG,
    Arguments,
    flag_number,
    flag_problems,
    flag_value,
    truncation_problem,
)
from megatron_rl.layout.ranks import context_tokens, may_fill_the_context
from megatron_rl.models.architecture import Architecture

DRAFT_FLAG = "--speculative-draft-model-path"
DRAFTLESS_ALGORITHMS = ("NONE", "NGRAM", "UNO")
OWN_DRAFT_ALGORITHMS = ("EAGLE", "NEXTN")  # which can draft with a model's own layers for multi-token prediction


class ContextCap(NamedTuple):
    tokens: int
    flag: str


def flag_conflicts(config: Config, model: Architecture | None) -> Iterator[Finding]:
    flags = config.server.args
    for problem in flag_problems(flags):
        yield Finding("server.args", problem)
    dtype = flag_value(flags, "--dtype", with_file=False)  # the job's own flag wins over a --config file
    if dtype and {"float": "float32"}.get(dtype, dtype) != config.model.dtype:
        why = f"--dtype {dtype} would give the servers other weights than the trainer's"
        yield Finding("server.args model.dtype", f"{why}; remove it, since model.dtype sets both")
    reason = _why_weights_must_load(config)
    if reason and flag_value(flags, "--load-format") == "dummy":
        yield Finding("server.args", f"--load-format dummy leaves the servers with random weights, since {reason}")
    if config.replayed_top_k and config.starts_servers:  # attached servers are asked when they come up
        limits = (flag_value(flags, SPECULATION_FLAG), flag_number(flags, MASK_FLAG))
        if why_biased := truncation_problem(config.replayed_top_k, *limits):
            yield Finding("server.args rollout.top_p rollout.top_k", why_biased)
    if model:
        yield from _draft_conflicts(flags, model)
        yield from _context_conflicts(config, model)


def context_cap(flags: Arguments) -> ContextCap | None:
    """The longest sequence that a server takes under these flags."""
    limits = {flag: flag_number(flags, flag) for flag in ("--context-length", "--max-total-tokens")}
    return min((ContextCap(int(tokens), flag) for flag, tokens in limits.items() if tokens is not None), default=None)


def longest_turn(config: Config) -> int:
    return max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)


def _why_weights_must_load(config: Config) -> str | None:
    if config.model.lora and config.model.lora.sync != "merged":
        return "a sync may bring only the adapter; remove the flag"
    if config.sync.method == "folder":
        return "a sync through a folder loads in that format too; remove the flag"
    if config.data.train is None and config.kind.reads_data_train:
        return "no trainer syncs to them; remove the flag"
    return None


def _draft_conflicts(flags: Arguments, model: Architecture) -> Iterator[Finding]:
    algorithm = (flag_value(flags, SPECULATION_FLAG) or "NONE").upper()
    drafts_itself = algorithm in OWN_DRAFT_ALGORITHMS and model.untrained
    if algorithm not in DRAFTLESS_ALGORITHMS and not drafts_itself and not flag_value(flags, DRAFT_FLAG):
        why = f"--speculative-algorithm {algorithm} needs a draft model"
        yield Finding("server.args", f"{why}; give one with {DRAFT_FLAG}, or use NGRAM, which needs none")


def _context_conflicts(config: Config, model: Architecture) -> Iterator[Finding]:
    keys = "server.args rollout.max_context_tokens rollout.max_new_tokens data.max_prompt_tokens"
    length = flag_number(config.server.args, "--context-length") or 0
    if length > model.max_positions and not os.environ.get("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"):
        why = f"--context-length exceeds the model's {model.max_positions:,} positions"
        yield Finding(keys, f"{why}; remove it, or lengthen the context with model.overrides")
    cap = context_cap(config.server.args)
    if not cap:
        return
    needed = context_tokens(config, model)
    limits = "rollout.max_context_tokens"
    if not may_fill_the_context(config):
        needed = min(needed, (config.data.max_prompt_tokens or 1) + longest_turn(config))
        limits = "data.max_prompt_tokens or max_new_tokens"
    if cap.tokens < needed:
        why = f"{cap.flag} {cap.tokens} would cut off responses, since the job's sequences may have {needed:,} tokens"
        yield Finding(keys, f"{why}; raise or remove it, or lower {limits}")
