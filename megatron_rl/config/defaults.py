"""The values that follow from other keys."""

from megatron_rl.config.kinds import KIND_KEYS
from megatron_rl.config.schema import Config

AGENT_CALLS = 100
MISMATCH_WEIGHT_CAP = 2.0
# In a job without a sampler, only these keys of these sections have any effect.
KEYS_IN_USE = {
    "rollout": ("prompts_per_step", "max_context_tokens", "dump", "workers"),
    "eval": ("every", "before_training", "max_prompts"),
    "environment": ("history",),
    "reward": (),
    "sandbox": (),
    "server": (),
    "critic": (),
    "sync": ("bucket_mib",),
}
OTHER_IDLE_KEYS = {
    "data": ["max_prompt_tokens", "missing_answers"],
    "algorithm": ["advantage", "advantage_config", "gamma", "lam", "whiten"],
}

# Under the Tinker API the clients decide all else in these sections.
KEYS_FOR_TINKER = {
    "run": ("dir", "seed", "device", "timeout_seconds"),
    "data": ("supervised",),  # which, like rollout.replay, is refused beside it
    "rollout": ("servers", "colocate", "max_context_tokens", "max_logprob_gap", "replay"),
    "optimizer": ("offload", "moments_dtype"),
    **dict.fromkeys(("reward", "environment", "sandbox", "eval", "algorithm", "critic", "checkpoint", "tracking"), ()),
}


def with_dependent_defaults(config: Config) -> Config:
    """A key that the user has set keeps its value."""
    changes: dict[str, object] = {}
    if config.eval.samples_per_prompt > 1 and "temperature" not in config.eval.model_fields_set:
        changes["eval.temperature"] = config.rollout.temperature
    if config.environment.agent and "max_turns" not in config.environment.model_fields_set:
        changes["environment.max_turns"] = AGENT_CALLS
    if keeps_cache_for_routes(config) and "keep_cache" not in config.rollout.model_fields_set:
        changes["rollout.keep_cache"] = True
    if leaves_mismatch_uncorrected(config) and "max_weight" not in config.algorithm.correction.model_fields_set:
        changes["algorithm.correction.max_weight"] = MISMATCH_WEIGHT_CAP
    return config.changed(changes)


def without_a_sampler(config: Config) -> tuple[Config, list[str]]:
    """With its usual loss, and the idle keys at their defaults so that no temperature can reach that loss.

    Such a config often extends an RL run's. Also returns the user's settings that are thus ignored.
    """
    changes: dict[str, object] = {}
    ignored = []
    for name in (*KEYS_IN_USE, *OTHER_IDLE_KEYS):
        section = getattr(config, name)
        fields = type(section).model_fields
        for key in OTHER_IDLE_KEYS.get(name) or [key for key in fields if key not in KEYS_IN_USE[name]]:
            dotted = f"{name}.{key}"
            if dotted in KIND_KEYS.split():
                continue
            changes[dotted] = 1 if key == "samples_per_prompt" else fields[key].default
            if key in section.model_fields_set and getattr(section, key) != changes[dotted]:
                ignored.append(dotted)
    if "loss_fn" not in config.algorithm.model_fields_set:
        changes |= {"algorithm.loss_fn": "cross_entropy", "algorithm.loss_fn_config": {}}
        if config.algorithm.loss_fn_config:
            ignored.append("algorithm.loss_fn_config")
    ignored += [f"the reward of {source.path}" for source in config.sources if source.reward]
    return config.changed(changes), ignored


def for_tinker(config: Config) -> tuple[Config, list[str]]:
    """Also returns the user's settings that have no effect there, as those of a recipe that the config extends."""
    changes: dict[str, object] = {}
    ignored = []
    for name, in_use in KEYS_FOR_TINKER.items():
        section = getattr(config, name)
        given = section.model_fields_set
        ignored += [f"{name}.{key}" for key in sorted(given) if key not in in_use]
        changes[name] = type(section)(**{key: getattr(section, key) for key in given if key in in_use})
    config = config.changed(changes).changed({"rollout.spread_workers": False})
    if config.parallel.overlap_grad_reduce is None:  # it would forbid several passes before a step
        config = config.changed({"parallel.overlap_grad_reduce": False})
    if (lora := config.model.lora) and not lora.targets:
        config = config.changed({"model.lora.targets": ["all-linear", "lm_head"]})
    return config, ignored


def keeps_cache_for_routes(config: Config) -> bool:
    """A request that is prefilled again after a sync would get the new weights' routes for its earlier tokens.

    Colocated servers hand their requests back before the trainer's turn, with the routes so far.
    """
    spans_a_sync = config.kind.samples and config.rollout.max_staleness > 0 and not config.rollout.colocate
    return spans_a_sync and config.algorithm.replay_routes


def leaves_mismatch_uncorrected(config: Config) -> bool:
    """A ratio to the sampler's logprobs covers it by itself, and cross entropy assumes nothing of the sampler."""
    algorithm = config.algorithm
    divides_by_sampler = algorithm.old_logprobs == "rollout" or algorithm.loss_divides_by_sampler
    divides_by_own_logprobs = not divides_by_sampler and algorithm.loss_fn != "cross_entropy"
    samples_in_fp8 = config.server.in_fp8 and config.kind.has_sampler
    return (config.rollout.max_staleness > 0 or samples_in_fp8) and divides_by_own_logprobs
