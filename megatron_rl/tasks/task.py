"""Loads and checks everything that a live run needs besides the weights: tokenizer, prompts, reward or environment."""

import datetime
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.config.load import parse_section
from megatron_rl.config.schema import Config, EnvironmentConfig
from megatron_rl.models.hub import TOKENIZER_FILES, model_folder
from megatron_rl.planning.inspection import Inspection
from megatron_rl.planning.layout import context_tokens
from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.runtime.files import read_mapping
from megatron_rl.runtime.imports import import_object
from megatron_rl.tasks.chat import Chat
from megatron_rl.tasks.columns import AnswerUse
from megatron_rl.tasks.conversation import Conversation
from megatron_rl.tasks.environment import Problem, Response
from megatron_rl.tasks.prompts import PromptSet, load_prompts
from megatron_rl.tasks.reward_trial import try_reward_once
from megatron_rl.tasks.rewards import BUILT_IN, RewardCall, RewardFunction
from megatron_rl.tasks.screening import PromptScreen

BUILT_IN_ENVIRONMENTS = {"kernelgym": "megatron_rl.tasks.kernelgym:KernelGym"}


@dataclass
class Task:
    train: PromptSet
    eval: PromptSet | None
    template_date: datetime.date
    template_digest: str


def template_date(config: Config) -> datetime.date:
    """A run keeps the date of its first start, so that its prompts stay the same across midnight and resumes."""
    recorded = read_mapping(Path(config.run.dir, "run.json")).get("template_date")
    try:
        return datetime.date.fromisoformat(str(config.data.template_date or recorded or datetime.date.today()))
    except ValueError as error:
        raise InputError(f"is no date ({error})") from None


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


def inspect_task(inspection: Inspection, try_reward: bool = False) -> tuple[Task | None, list[tuple[str, str]]]:
    """Adds its problems to `inspection`. Also returns labelled facts for `megatron-rl check`."""
    config, facts = inspection.config, []
    chat = reward = None
    today = datetime.date.today()
    with inspection.checking("data.template_date"):
        today = template_date(config)
    if inspection.architecture and inspection.has_model_files:
        with inspection.checking("model.path"):
            folder = model_folder(config.model.path, TOKENIZER_FILES)
            chat = Chat(folder, config.data, config.rollout.stop_tokens, today)
    answer_use = AnswerUse.NEEDED if config.environment.name == "kernelgym" else AnswerUse.POSSIBLE
    if config.reward.fn:
        with inspection.checking("reward.fn"):
            reward = RewardFunction(config.reward)
            answer_use = reward.answer_use
    if config.environment.name:
        with inspection.checking("environment.name"):
            environment_class(config.environment)

    sets: dict[str, PromptSet] = {}
    for name, path in (("data.train", config.data.train), ("data.eval", config.data.eval)):
        if path and inspection.sound("data.prompt_key data.answer_key"):
            with inspection.checking(name):
                prompts = sets[name] = _load(inspection, name, Path(path), chat, answer_use)
                columns = (
                    f"prompt from {prompts.prompt_key}, answer from {' or '.join(prompts.answer_keys) or 'no column'}"
                )
                facts.append((name, f"{len(prompts):,} prompts; {columns}"))
    if reward:
        with inspection.checking("reward.fn"):
            for prompts in sets.values():
                reward.check(RewardCall(prompts[0], Response(""), prompts.answer_key(prompts[0].row)))
            facts.append(("reward", f"{config.reward.fn}, called as {reward.convention} does"))
    if not (train := sets.get("data.train")):
        return None, facts
    if chat:
        facts += _first_problem(inspection, chat, train, reward if try_reward and not inspection.problems else None)
    return Task(train, sets.get("data.eval"), today, chat.digest() if chat else ""), facts


def _first_problem(
    inspection: Inspection, chat: Chat, prompts: PromptSet, reward: RewardFunction | None
) -> list[tuple[str, str]]:
    problem = prompts[next((row for row in range(len(prompts)) if row not in prompts.skipped), 0)]
    conversation = Conversation(chat, problem.prompt, tools=prompts.tools(problem.row))
    facts = [("first answer", excerpt(problem.answer, 200))]
    if reward:
        facts.append(
            ("its reward", try_reward_once(inspection, reward, conversation, problem, prompts.answer_key(problem.row)))
        )
    return [*facts, ("first prompt", f"{len(conversation.tokens)} tokens\n{conversation.text}")]


def _load(inspection: Inspection, name: str, path: Path, chat: Chat | None, answer_use: AnswerUse) -> PromptSet:
    config, model = inspection.config, inspection.architecture
    built_in = config.reward.fn in BUILT_IN or config.environment.name in BUILT_IN_ENVIRONMENTS
    missing_answers = config.data.missing_answers or ("error" if built_in else "skip")
    data = config.data.model_copy(update={"missing_answers": missing_answers})
    if not (chat and model):
        return load_prompts(path, data, answer_use)
    limit = data.max_prompt_tokens or context_tokens(config, model) - config.rollout.max_new_tokens
    screen = PromptScreen(chat, limit if limit > 0 else sys.maxsize, model.vocab_size)  # no room is reported elsewhere
    prompts = load_prompts(path, data, answer_use, screen, model.multimodal)
    inspection.cautions += [f"{name}: {caution}" for caution in (*prompts.cautions, *screen.cautions())]
    if prompts.overlong and (config.data.overlong == "error" or not len(prompts)):
        raise InputError(f"{_overlong(prompts, limit)}; shorten them, or raise data.max_prompt_tokens")
    if prompts.overlong:
        inspection.cautions.append(f"{name}: {_overlong(prompts, limit)} and are left out")
    return prompts


def _overlong(prompts: PromptSet, limit: int) -> str:
    total = len(prompts) + prompts.overlong
    share = f"{prompts.overlong:,} of {total:,} prompts"
    return f"{share} are too long, over {limit} tokens (first at {prompts.first_overlong})"
