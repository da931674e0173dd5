"""A request and its reply in the one form that a session works with, and what all protocols check alike.

Every parameter of a request is honoured, is known to be harmless, or is refused by name.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from megatron_rl.chat.messages import HoldsNoText, as_prompt, checked_messages, repaired
from megatron_rl.chat.template import Chat
from megatron_rl.chat.tools import Tools, checked_tools
from megatron_rl.data.environment import Message, Messages
from megatron_rl.runtime.errors import InputError, excerpt

type Json = dict[str, Any]

MODEL_NAME = "policy"
MOST_STOPS = 64
OVERRIDDEN = {"model", "temperature", "top_p", "top_k", "seed"}  # by the run's own
BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "stream_options", "cache_control"}
BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
BIASES = "it would change the distribution that is sampled, and so bias the gradient"
ANY_JSON = "Reply with a JSON object, and with nothing else."
JSON_OF_A_SCHEMA = "Give your final answer as JSON that fits this schema, with nothing else:\n"

Stops = Annotated[list[str], Field(max_length=MOST_STOPS)]
TokenLimit = Annotated[int | None, Field(ge=1, description="must be a whole number from 1, not {given}")]


class Refusal(Exception):
    """Becomes an error in the shape of the request's protocol."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # of the one that is required


@dataclass
class ModelRequest:
    messages: Messages
    tools: Tools | None
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    parallel_calls: bool = True
    stops: list[str] = field(default_factory=list)
    most_tokens: int | None = None
    stream: bool = False
    body: Json = field(default_factory=dict)  # as it came, for the protocol's reply

    def __post_init__(self) -> None:
        names = self.tool_names
        if self.tool_choice.mode == "required" and not names:
            raise Refusal("tool_choice asks for a call, but the request has no tools", "tool_choice")
        if self.tool_choice.name not in (None, *names):
            raise Refusal(f"tool_choice names {excerpt(self.tool_choice.name)}, which is not in tools", "tool_choice")
        if self.tool_choice.mode == "required" and self.messages[-1]["role"] == "assistant":
            raise Refusal("tool_choice and the last message both say how the reply begins; keep one", "tool_choice")

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools or []]

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice.mode != "none"

    @property
    def one_call_only(self) -> bool:
        return self.may_call_tools and not self.parallel_calls


@dataclass
class Completion:
    id: str
    created: int
    message: Message  # as chat templates take it
    is_truncated: bool
    stop: str  # the client's own stop string, if that ended it. The message lacks it
    prompt_tokens: int
    completion_tokens: int


class Protocol:
    """One serves all of an episode's requests in its API. The errors are OpenAI's, unless a protocol has its own.

    A stream's events all come at once, since only a whole response can be parsed and cut at a stop string.
    """

    keep_alive: ClassVar[str] = ": keep-alive\n\n"

    def __init__(self, chat: Chat) -> None:
        self.chat = chat

    def read(self, data: bytes) -> ModelRequest:
        try:
            body = json.loads(data)
            if not isinstance(body, dict):
                raise Refusal("the body must be a JSON object")
            return self.request({key: value for key, value in body.items() if value is not None})
        except InputError as error:
            raise Refusal(str(error)) from None
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the body is not valid JSON, or is nested too deeply: {error}") from None

    def request(self, body: Json) -> ModelRequest:
        raise NotImplementedError

    def reply(self, request: ModelRequest, completion: Completion) -> Json:
        raise NotImplementedError

    def events(self, request: ModelRequest, completion: Completion) -> Iterator[str]:
        raise NotImplementedError

    def token_count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}

    def error_event(self, refusal: Refusal) -> str:
        """For a stream that has begun."""
        return event(self.error(refusal))

    def parameters[Model: BaseModel](
        self, body: Json, honoured: type[Model], harmless: Collection[str], refused: Mapping[str, tuple[Any, str]]
    ) -> Model:
        """`refused` has the value that asks for nothing, and why no other is allowed.

        The description of a field that is `honoured` is what a refusal of its value says.
        """
        for key, value in body.items():
            if key in refused and value != refused[key][0]:
                message = f"{key} = {excerpt(value)} is not supported in training: {refused[key][1]}"
                raise Refusal(message, key, "unsupported_value")
            if key == "chat_template_kwargs":
                if not isinstance(value, dict) or not self.chat.agrees_with(value):
                    raise Refusal(f"{key} must agree with the run's data.chat_template_args", key, "unsupported_value")
            elif key not in {*honoured.model_fields, *OVERRIDDEN, *BOOKKEEPING, *harmless, *refused}:
                raise Refusal(f"the parameter {excerpt(key)} is not supported; remove it", key, "unsupported_parameter")
        try:
            return honoured.model_validate(body)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            need = honoured.model_fields[key].description or "has the wrong type: {given}"
            raise Refusal(f"{key} {need.format(given=excerpt(body.get(key)))}", key) from None


def event(data: Json, is_named: bool = False) -> str:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def tools_of(given: Any) -> Tools | None:
    try:
        return checked_tools(given, "tools")
    except InputError as error:
        raise Refusal(str(error), "tools") from None


def messages_of(given: Messages, name: str, answer_format: Any = None) -> Messages:
    """A format is only shown to the model. Constrained sampling would not be the distribution that is trained."""
    entries = _with_results_in_order([repaired(message) for message in given])
    for entry in entries:
        if entry.get("role") in ("assistant", "tool") and entry.get("content") is None:
            entry["content"] = ""
    try:
        messages = checked_messages(entries, name)
        assert isinstance(messages, list)
        if any("weight" in message for message in messages):
            raise InputError("a message is marked as not to be learnt, but every reply is trained; remove the mark")
        as_prompt(messages, name)
    except HoldsNoText:
        raise Refusal(f"the messages in {name} hold no text", name) from None
    except InputError as error:
        raise Refusal(str(error), name) from None
    if instruction := _format_instruction(answer_format):
        # In the first question, so that later calls with the same format go on from this one's ids.
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] += f"\n\n{instruction}"
    return messages


def _with_results_in_order(messages: Messages) -> Messages:
    """Tools may finish in any order, and most templates show no ids, so the model pairs results with calls by place."""
    ordered: Messages = []
    for are_results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        part = list(run)
        calls = ordered[-1].get("tool_calls") if are_results and ordered else None
        ids = [call.get("id") for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
        if all(message.get("tool_call_id") in ids for message in part) and ids.count(None) == 0:
            part.sort(key=lambda message: ids.index(message["tool_call_id"]))
        ordered += part
    return ordered


def _format_instruction(given: Any) -> str | None:
    kind = given.get("type") if isinstance(given, dict) else given
    if kind in (None, "text") and not isinstance(given, str):
        return None
    if kind == "json_object":
        return ANY_JSON
    described = given.get("json_schema", given) if isinstance(given, dict) else None
    if kind != "json_schema" or not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
        message = f"a format must be text, json_object, or json_schema with a schema, not {excerpt(given)}"
        raise Refusal(message, "response_format", "unsupported_value")
    purpose = {"description": described["description"]} if described.get("description") else {}
    return JSON_OF_A_SCHEMA + json.dumps(purpose | described["schema"], ensure_ascii=False)


def openai_tool_choice(given: Any) -> ToolChoice:
    if given in ("auto", "none", "required"):
        return ToolChoice(given)
    named = given.get("function", given) if isinstance(given, dict) and given.get("type") == "function" else None
    if not isinstance(named, dict) or not isinstance(named.get("name"), str):
        message = f"tool_choice must be auto, none, required or one function, not {excerpt(given)}"
        raise Refusal(message, "tool_choice", "unsupported_value")
    return ToolChoice("required", named["name"])
