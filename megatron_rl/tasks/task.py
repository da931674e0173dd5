"""Loads and checks everything that a live run needs besides the weights: tokenizer, prompts, reward or environment."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.config.architecture import TOKENIZER_FILES, model_folder
from megatron_rl.config.layout import context_tokens
from megatron_rl.config.load import Inspection, parse_section
from megatron_rl.config.schema import Config, EnvironmentConfig
from megatron_rl.errors import InputError
from megatron_rl.imports import import_object
from megatron_rl.tasks.chat import Chat
from megatron_rl.tasks.environment import Problem, Response
from megatron_rl.tasks.prompts import PromptSet, load_prompts
from megatron_rl.tasks.rewards import RewardCall, RewardFunction

BUILT_IN_ENVIRONMENTS = {"kernelgym": "megatron_rl.tasks.kernelgym:KernelGym"}


@dataclass
class Task:
    train: PromptSet
    eval: PromptSet | None


def environment_class(settings: EnvironmentConfig) -> Any:
    name = str(settings.name)
    cls = import_object(BUILT_IN_ENVIRONMENTS.get(name, name))
    if not all(inspect.iscoroutinefunction(getattr(cls, method, None)) for method in ("start", "step")):
        raise InputError(f"{name} needs `async def start(self)` and `async def step(self, response)`")
    if name in BUILT_IN_ENVIRONMENTS:
        parse_section(cls.settings_schema, "environment.args", settings.args)
    try:
        inspect.signature(cls).bind(Problem(""), **settings.args)
    except TypeError as error:
        raise InputError(f"{name}(problem, **environment.args) cannot be called: {error}") from None
    return cls


def inspect_task(inspection: Inspection) -> tuple[Task | None, list[tuple[str, str]]]:
    """Adds its problems to `inspection`. Also returns labelled facts for `megatron-rl check`."""
    config, facts = inspection.config, []
    chat, limit = None, 0
    if inspection.architecture and inspection.has_model_files:
        limit = context_tokens(config, inspection.architecture) - config.rollout.max_new_tokens
        limit = config.data.max_prompt_tokens or limit
        with inspection.checking("model.path"):
            chat = Chat(model_folder(config.model.path, TOKENIZER_FILES), config.data, config.rollout.stop_tokens)
    sets: dict[str, PromptSet] = {}
    for name, path in (("train", config.data.train), ("eval", config.data.eval)):
        if path and inspection.sound("data.prompt_key data.answer_key"):
            with inspection.checking(f"data.{name}"):
                prompts = sets[name] = _load(Path(path), config, chat if limit > 0 else None, limit)
                columns = f"prompt from {prompts.prompt_key}, answer from {prompts.answer_key or 'no column'}"
                facts.append((f"data.{name}", f"{len(prompts):,} prompts; {columns}"))
                if prompts.overlong:
                    inspection.cautions.append(f"data.{name}: {_overlong(prompts, limit)} and are left out")
    train = sets.get("train")
    if config.reward.fn:
        with inspection.checking("reward.fn"):
            reward = RewardFunction(config.reward.fn, config.reward.args)
            for prompts in sets.values():
                reward.check(RewardCall(prompts[0], Response(""), prompts.answer_key))
            facts.append(("reward", f"{config.reward.fn}, called as {reward.convention} does"))
    if config.environment.name:
        with inspection.checking("environment.name"):
            environment_class(config.environment)
    if train and chat:
        with inspection.checking("data.train"):
            text = chat.render(chat.messages(train[0].prompt))
            facts.append(("first prompt", f"{len(chat.encode_first(text))} tokens\n{text}"))
    return Task(train, sets.get("eval")) if train else None, facts


def _load(path: Path, config: Config, chat: Chat | None, limit: int) -> PromptSet:
    needs_answer = config.reward.fn == "math" or config.environment.name == "kernelgym"
    prompts = load_prompts(
        path, config.data, needs_answer, lambda problem: not chat or chat.fits(problem.prompt, limit)
    )
    if prompts.overlong and (config.data.overlong == "error" or not len(prompts)):
        raise InputError(f"{_overlong(prompts, limit)}; shorten them, or raise data.max_prompt_tokens")
    return prompts


def _overlong(prompts: PromptSet, limit: int) -> str:
    total = len(prompts) + prompts.overlong
    share = f"{prompts.overlong:,} of {total:,} prompts"
    return f"{share} are too long, over {limit} tokens (first at {prompts.first_overlong})"
