"""The defaults that depend on other keys. A key that the user has set keeps its value."""

from megatron_rl.config.schema import Config

AGENT_CALLS = 100
STALE_WEIGHT_CAP = 2.0


def with_dependent_defaults(config: Config) -> Config:
    changes: dict[str, object] = {}
    if config.eval.samples_per_prompt > 1 and "temperature" not in config.eval.model_fields_set:
        changes["eval.temperature"] = config.rollout.temperature
    if config.environment.agent and "max_turns" not in config.environment.model_fields_set:
        changes["environment.max_turns"] = AGENT_CALLS
    if keeps_cache_for_routes(config) and "keep_cache" not in config.rollout.model_fields_set:
        changes["rollout.keep_cache"] = True
    if leaves_staleness_uncorrected(config) and "max_weight" not in config.algorithm.correction.model_fields_set:
        changes["algorithm.correction.max_weight"] = STALE_WEIGHT_CAP
    return config.changed(changes)


def keeps_cache_for_routes(config: Config) -> bool:
    """A request that is prefilled again after a sync would get the new weights' routes for its earlier tokens."""
    return config.kind.samples and config.rollout.max_staleness > 0 and config.algorithm.replay_routes


def leaves_staleness_uncorrected(config: Config) -> bool:
    """A ratio to the sampler's logprobs covers the lag by itself, and cross entropy assumes nothing of the sampler."""
    algorithm = config.algorithm
    divides_by_own_logprobs = algorithm.old_logprobs == "trainer" and algorithm.loss_fn != "cross_entropy"
    return config.rollout.max_staleness > 0 and divides_by_own_logprobs
