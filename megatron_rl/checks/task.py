"""Settings of the data, the rewards and the sampling that conflict with each other or with the model."""

from collections.abc import Iterator

from megatron_rl.checks.supervised import supervised_conflicts
from megatron_rl.config.load import Finding, unused
from megatron_rl.config.schema import Config, as_sources
from megatron_rl.layout.ranks import context_tokens
from megatron_rl.models.architecture import Architecture


def task_conflicts(config: Config, model: Architecture | None) -> Iterator[Finding]:
    rollout = config.rollout
    if config.data.eval is None and rollout.replay is None:
        yield from unused("eval", config.eval, " ".join(type(config.eval).model_fields), "data.eval", "data.eval")
    if config.data.supervised:
        yield from supervised_conflicts(config)
    elif config.needs_servers:
        yield from sampling_conflicts(config, model)
    if rollout.replay is not None:
        if config.run.epochs:
            yield Finding("run.epochs", "has no meaning in a replay, whose file numbers its steps; set run.steps")
        return
    if config.data.train is None:
        yield Finding("data.train rollout.replay", "is required, unless rollout.replay names a rollout file")
    if config.algorithm.minibatches > rollout.prompts_per_step:
        keys = "algorithm.minibatches rollout.prompts_per_step"
        yield Finding(keys, f"must not exceed rollout.prompts_per_step ({rollout.prompts_per_step}): groups stay whole")
    if model and context_tokens(config, model) > model.max_positions:
        yield Finding("rollout.max_context_tokens", f"must not exceed the model's {model.max_positions} positions")
    if not config.data.chat_template:
        yield from unused("data", config.data, "chat_template_args system_prompt", "data.chat_template", "")
    if config.kind.samples:
        yield from _group_conflicts(config)


def sampling_conflicts(config: Config, model: Architecture | None) -> Iterator[Finding]:
    """Those of any job that samples, to train or to evaluate."""
    yield from _reward_conflicts(config)
    for source in as_sources(config.data.eval):
        if source.weight is not None:
            yield Finding("data.eval", f"{source.path} has a weight, but every held-out prompt is used; remove it")
    if model is None:
        return
    context = context_tokens(config, model)
    for name, new_tokens in (("rollout", config.rollout.max_new_tokens), ("eval", config.eval.max_new_tokens)):
        if new_tokens and new_tokens + (config.data.max_prompt_tokens or 1) > context:
            keys = f"{name}.max_new_tokens data.max_prompt_tokens rollout.max_context_tokens"
            yield Finding(keys, f"plus the prompt (data.max_prompt_tokens) exceeds the context of {context} tokens")


def sampling_cautions(config: Config) -> Iterator[str]:
    settings = config.eval
    if settings.samples_per_prompt > 1 and (settings.temperature == 0 or settings.top_k == 1):
        yield (
            f"eval.samples_per_prompt is {settings.samples_per_prompt}, but at temperature 0 or top-k 1 all samples "
            "are the same, and pass@k only repeats pass@1; raise eval.temperature"
        )


def _reward_conflicts(config: Config) -> Iterator[Finding]:
    reward = config.reward
    environment = config.environment
    keys = "reward.fn environment.name environment.agent rollout.replay reward.group_fn data.train data.eval"
    if sum(map(bool, (reward.fn, environment.name, environment.agent))) > 1:
        yield Finding(keys, "set either this, environment.name or environment.agent, and only one of them")
    elif not (reward.fn or environment.name or environment.agent or reward.group_fn):
        if config.rollout.replay:
            yield Finding(f"data.eval {keys}", "needs reward.fn or environment.name, also in a replay; or remove it")
        elif config.algorithm.distillation.teacher and config.data.train:
            if not all(source.reward for source in as_sources(config.data.eval)):
                yield Finding("data.eval", "needs a reward, though training does not; give each of its sources one")
            if config.rollout.drop_tied_groups and not any(source.reward for source in as_sources(config.data.train)):
                yield Finding("rollout.drop_tied_groups", "would drop every group, since there is no reward; remove it")
        elif not config.sources or not all(source.reward for source in config.sources):
            yield Finding(keys, "set either this, environment.name or environment.agent, or give every source a reward")
    for key, sources in (("data.train", config.data.train), ("data.eval", config.data.eval)):
        for source in as_sources(sources):
            if source.reward_args and not source.reward:
                yield Finding(key, f"{source.path} has reward_args, which need a reward beside them")
    if not (environment.name or environment.agent):
        names = "args max_turns history timeout_seconds tool_call_format"
        needs = "environment.name or environment.agent"
        yield from unused("environment", environment, names, needs, "environment.name environment.agent")
    if not environment.agent:
        yield from unused("environment", environment, "workers host", "environment.agent", "environment.agent")
    elif not config.data.chat_template:
        yield Finding("environment.agent data.chat_template", "sends messages, which need data.chat_template: true")
    if environment.host in ("0.0.0.0", "::"):
        yield Finding("environment.host", "is also where agents are sent, so it must be one address of the node")
    if reward.group_fn is None:
        yield from unused("reward", reward, "group_args", "reward.group_fn", "reward.group_fn")
    if reward.fn is None:
        names = "args"
        if not reward.group_fn and not any(source.reward for source in config.sources):
            names += " timeout_seconds async_calls_per_worker"
            names += "" if reward.workers == 2 else " workers"  # which older releases wrote out as the default
        yield from unused("reward", reward, names, "reward.fn", keys)


def _group_conflicts(config: Config) -> Iterator[Finding]:
    rollout = config.rollout
    algorithm = config.algorithm
    if rollout.truncated != "penalize":
        yield from unused("rollout", rollout, "truncation_penalty", "truncated: penalize", "rollout.truncated")
    if rollout.overlong_buffer_tokens is None:
        yield from unused("rollout", rollout, "overlong_penalty", *["rollout.overlong_buffer_tokens"] * 2)
    elif rollout.overlong_buffer_tokens > rollout.max_new_tokens:
        keys = "rollout.overlong_buffer_tokens rollout.max_new_tokens"
        yield Finding(keys, f"is the end of rollout.max_new_tokens ({rollout.max_new_tokens}), and must not exceed it")
    if not rollout.drop_tied_groups:
        names = "max_sampling_rounds tie_key"
        yield from unused("rollout", rollout, names, "drop_tied_groups", "rollout.drop_tied_groups")
    needs_peers = algorithm.advantage in ("grpo", "dr_grpo", "rloo") and not algorithm.learns_from_ties
    if rollout.samples_per_prompt == 1 and (needs_peers or rollout.drop_tied_groups):
        keys = "rollout.samples_per_prompt algorithm.advantage"
        yield Finding(keys, "a group of one always ties, so nothing would be learnt; use 2 or more")
