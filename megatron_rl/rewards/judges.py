"""Imports the code that scores episodes, so that its faults show before a job starts."""

import inspect
from typing import Any

from megatron_rl.chat.template import Chat
from megatron_rl.chat.tool_calls import ResponseParser, tool_definitions
from megatron_rl.checks.inspection import Inspection
from megatron_rl.config.load import parse_section
from megatron_rl.config.schema import EnvironmentConfig, RewardConfig, SourceConfig, as_sources
from megatron_rl.data.environment import Problem, Response
from megatron_rl.episodes.agents.worker import agent_function
from megatron_rl.prompts.answers import AnswerUse
from megatron_rl.prompts.held_out import RowUse
from megatron_rl.prompts.mixture import Part
from megatron_rl.rewards.function import BUILT_IN, RewardCall, RewardFunction
from megatron_rl.rewards.group_function import GroupCall, GroupRewardFunction
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.imports import import_object

BUILT_IN_ENVIRONMENTS = {"kernelgym": "megatron_rl.rewards.kernelgym:KernelGym"}

type Facts = list[tuple[str, str]]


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


class Judges:
    def __init__(self, inspection: Inspection) -> None:
        self.inspection = inspection
        self.config = (config := inspection.config)
        self.rewards: dict[str, RewardFunction] = {}
        self.group_reward: GroupRewardFunction | None = None
        self.environment: Any = None
        if config.data.supervised:
            return
        if config.reward.fn:
            self._import("reward.fn", config.reward)
        for key, sources in (("data.train", config.data.train), ("data.eval", config.data.eval)):
            for source in as_sources(sources):
                if source.reward and (settings := config.reward_of(source)):
                    self._import(key, settings)
        if config.reward.group_fn:
            with inspection.checking("reward.group_fn"):
                self.group_reward = GroupRewardFunction(config.reward)
        if config.environment.name:
            with inspection.checking("environment.name"):
                self.environment = environment_class(config.environment)
        if config.environment.agent:
            with inspection.checking("environment.agent"):
                agent_function(config.environment)

    def function(self, settings: RewardConfig | None) -> RewardFunction | None:
        return self.rewards.get(repr(settings))

    def answer_needs(self, source: SourceConfig) -> tuple[AnswerUse, str]:
        if reward := self.function(self.config.reward_of(source)):
            return reward.answer_use, "error" if reward.name in BUILT_IN else "skip"
        if self.config.environment.name in BUILT_IN_ENVIRONMENTS:
            return AnswerUse.NEEDED, "error"
        return AnswerUse.POSSIBLE, "skip"

    def row_use(self, part: Part) -> RowUse:
        if not part.reward and (self.config.environment.name or self.config.environment.agent):
            return RowUse.SETS_THE_TASK
        reward = self.function(part.reward) or self.group_reward
        return RowUse.GRADES if reward and reward.reads_other_columns else RowUse.NONE

    def check_calls(self, parts: list[Part]) -> Facts:
        """Whether each function gets all its arguments from the first row of each of its files."""
        with self.inspection.checking("reward.fn"):
            for part in parts:
                if reward := self.function(part.reward):
                    reward.check(_blank_call(part))
        if self.group_reward:
            with self.inspection.checking("reward.group_fn"):
                for part in parts:
                    self.group_reward.check(GroupCall([_blank_call(part)], [0.0], [[]]))
        functions = [*self.rewards.values(), *filter(None, [self.group_reward])]
        return [("reward", f"{function.name}, called as {function.convention} does") for function in functions]

    def check_tools(self, chat: Chat) -> Facts:
        """An agent's tools show only in its requests, so for an agent a template without tools is no error yet."""
        parser = ResponseParser(chat, self.config.environment.tool_call_format)
        cls = self.environment
        if parser.own_format:
            with self.inspection.checking("environment.tool_call_format"):
                parser.require_tools()
            if not parser.supports_tools:
                return []
        with self.inspection.checking("environment.name"):
            if cls and _declares_tools(cls):
                if isinstance(schemas := getattr(cls, "tool_schemas", None), list | tuple | dict):
                    tool_definitions(schemas)
                return [("tools", f"calls are read as {parser.require_tools()} writes them")]
        if self.config.environment.agent:
            try:
                return [("tools", f"calls are read as {parser.require_tools()} writes them")]
            except InputError as error:
                return [("tools", f"a request with tools will be refused, since {error}")]
        return []

    def _import(self, key: str, settings: RewardConfig) -> None:
        with self.inspection.checking(key):
            self.rewards[repr(settings)] = RewardFunction(settings)


def _declares_tools(cls: Any) -> bool:
    """On the class, or in one of its methods: making an environment just to see could start a sandbox."""
    methods = [method for _, method in inspect.getmembers(cls, inspect.isfunction)]
    return bool(getattr(cls, "tool_schemas", None)) or any("tool_schemas" in own.__code__.co_names for own in methods)


def _blank_call(part: Part) -> RewardCall:
    return RewardCall(part.prompts[0], Response(""), part.prompts.answer_key(part.prompts[0].row))
