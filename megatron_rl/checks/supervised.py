"""What `data.supervised` means for the rest of a config, which often extends that of an RL run."""

from collections.abc import Iterator

from megatron_rl.algorithms.loss_config import bind_loss, loss_problems
from megatron_rl.config.load import Finding, unused
from megatron_rl.config.schema import Config

# In these sections, only the keys named here have any effect.
KEYS_IN_USE = {
    "rollout": ("prompts_per_step", "max_context_tokens", "dump", "workers", "replay"),
    "eval": ("every", "before_training", "max_prompts"),
    "environment": ("history",),
    "reward": (),
    "server": (),
    "critic": (),
    "sync": ("bucket_mib",),
}
OTHER_IDLE_KEYS = {
    "data": ("max_prompt_tokens", "missing_answers"),
    "algorithm": ("advantage", "advantage_config", "gamma", "lam", "whiten"),
}


def _idle_keys(config: Config) -> Iterator[tuple[str, str]]:
    for name, in_use in KEYS_IN_USE.items():
        yield from ((name, key) for key in type(getattr(config, name)).model_fields if key not in in_use)
    yield from ((name, key) for name, keys in OTHER_IDLE_KEYS.items() for key in keys)


def ignored_when_supervised(config: Config) -> Iterator[str]:
    plain = for_supervised_training(config)
    ignored = [
        f"{name}.{key}"
        for name, key in _idle_keys(config)
        if key in getattr(config, name).model_fields_set
        and getattr(getattr(config, name), key) != getattr(getattr(plain, name), key)
    ]
    ignored += ["algorithm.loss_fn_config"] if plain.algorithm.loss_fn_config != config.algorithm.loss_fn_config else []
    ignored += [f"the reward of {source.path}" for source in config.sources if source.reward]
    if ignored:
        yield f"data.supervised samples and scores nothing, so these have no effect: {', '.join(ignored)}"


def for_supervised_training(config: Config) -> Config:
    """With the idle keys at their defaults, so that no temperature can reach the loss, and with its usual loss."""
    changes: dict[str, dict[str, object]] = {name: {} for name in (*KEYS_IN_USE, *OTHER_IDLE_KEYS)}
    for name, key in _idle_keys(config):
        changes[name][key] = type(getattr(config, name)).model_fields[key].default
    changes["rollout"]["samples_per_prompt"] = 1
    if "loss_fn" not in config.algorithm.model_fields_set:
        changes["algorithm"] |= {"loss_fn": "cross_entropy", "loss_fn_config": {}}
    return config.changed({f"{name}.{key}": changes[name][key] for name in changes for key in changes[name]})


def supervised_conflicts(config: Config) -> Iterator[Finding]:
    algorithm = config.algorithm
    if config.rollout.replay:
        yield Finding("data.supervised rollout.replay", "reads data.train, and rollout.replay a file; remove one")
    keys = "old_logprobs replay_routes kl_penalty_coef"
    yield from unused("algorithm", algorithm, keys, "a sampler, which data.supervised lacks", "")
    if algorithm.correction.active:
        yield Finding("algorithm.correction", "corrects for a sampler, which data.supervised lacks; remove it")
    if not any(loss_problems(algorithm.loss_fn, algorithm.loss_fn_config)):
        inputs = bind_loss(algorithm.loss_fn, algorithm.loss_fn_config).inputs
        if lacking := [name for name in ("advantages", "sampler_logprobs") if name in inputs]:
            why = f"{algorithm.loss_fn} takes {lacking[0]}, which data.supervised lacks"
            yield Finding("algorithm.loss_fn", f"{why}; use cross_entropy")
