"""Settings that conflict with serving the Tinker API."""

from collections.abc import Iterator

from megatron_rl.config.load import Finding
from megatron_rl.config.schema import Config
from megatron_rl.layout.ranks import context_tokens
from megatron_rl.models.architecture import Architecture


def tinker_conflicts(config: Config, model: Architecture | None) -> Iterator[Finding]:
    for key in ("overlap_grad_reduce", "overlap_param_gather"):
        if getattr(config.parallel, key):
            yield Finding(f"parallel.{key}", "allows one pass for each step, and Tinker's clients make any; remove it")
    if config.model.lora and config.model.lora.init:
        yield Finding("model.lora.init", "has no use under Tinker, whose clients start their own adapters; remove it")
    if model and context_tokens(config, model) > model.max_positions:
        yield Finding("rollout.max_context_tokens", f"must not exceed the model's {model.max_positions} positions")
