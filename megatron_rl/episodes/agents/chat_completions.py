"""OpenAI's Chat Completions protocol: its requests, replies and errors.

Every parameter of a request is honoured, is known to be harmless, or is refused by name.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from megatron_rl.chat.messages import HoldsNoText, as_prompt, checked_messages, repaired
from megatron_rl.chat.template import Chat
from megatron_rl.chat.tools import checked_tools
from megatron_rl.data.environment import Message, Messages
from megatron_rl.runtime.errors import InputError, excerpt

MODEL_NAME = "policy"
MOST_STOPS = 64
OVERRIDDEN = {"model", "temperature", "top_p", "top_k", "seed"}  # by the run's own
BOOKKEEPING = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
}
_BIASES = "it would change the distribution that is sampled, and so bias the gradient"
REFUSED = {  # the value that asks for nothing, and why no other is allowed
    "n": (1, "each call is one sample, and groups come from rollout.samples_per_prompt; make several calls"),
    "response_format": ({"type": "text"}, f"structured output is not sampled freely, so {_BIASES}"),
    "frequency_penalty": (0, _BIASES),
    "presence_penalty": (0, _BIASES),
    "repetition_penalty": (1, _BIASES),
    "min_p": (0, _BIASES),
    "logit_bias": ({}, _BIASES),
    "logprobs": (False, "they are not returned; rollout.dump keeps them"),
    "top_logprobs": (0, "they are not computed"),
    "modalities": (["text"], "the model writes only text"),
    "functions": ([], "use tools"),
    "reasoning_effort": (None, "the chat template decides on reasoning; set data.chat_template_args"),
}
# Clients add these to a reply, which they then send back. They only repeat what its other keys say.
_CLIENTS_KEYS = ("parsed", "parsed_arguments", "provider_specific_fields")


class Refusal(Exception):
    """Becomes an error in OpenAI's shape."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


_Stop = str | Annotated[list[str], Field(max_length=MOST_STOPS)]
_TokenLimit = Annotated[int | None, Field(ge=1, description="must be a whole number from 1, not {given}")]


class ChatRequest(BaseModel, strict=True):
    """The parameters that are honoured. A field's description is what a refusal of its value says."""

    stop: _Stop = Field([], description=f"must be a text, or a list of up to {MOST_STOPS}")
    max_tokens: _TokenLimit = None
    max_completion_tokens: _TokenLimit = None
    messages: list[dict[Any, Any]] = Field(min_length=1, description="must be a list of one or more objects")
    tools: Any = []
    tool_choice: Any = "auto"
    parallel_tool_calls: Any = True
    stream: Any = False
    stream_options: Any = None

    @property
    def stops(self) -> list[str]:
        given = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in given if stop]

    @property
    def most_tokens(self) -> int | None:
        return min(filter(None, [self.max_tokens, self.max_completion_tokens]), default=None)

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def one_call_only(self) -> bool:
        return self.may_call_tools and self.parallel_tool_calls is False


def read_request(data: bytes, chat: Chat) -> ChatRequest:
    try:
        body = json.loads(data)
        if not isinstance(body, dict):
            raise Refusal("the body must be a JSON object")
        return _request({key: value for key, value in body.items() if value is not None}, chat)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not valid JSON, or is nested too deeply: {error}") from None


def _request(body: dict[str, Any], chat: Chat) -> ChatRequest:
    _refuse_what_cannot_be_honoured(body, chat)
    try:
        request = ChatRequest.model_validate(body)
        request.tools = checked_tools(request.tools, "tools")
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        need = str(ChatRequest.model_fields[key].description)
        raise Refusal(f"{key} {need.format(given=excerpt(body.get(key)))}", key) from None
    except InputError as error:
        raise Refusal(str(error), "tools") from None
    request.messages = _messages(request.messages)
    return request


def _refuse_what_cannot_be_honoured(body: dict[str, Any], chat: Chat) -> None:
    for key, value in body.items():
        if key in REFUSED and value != REFUSED[key][0]:
            message = f"{key} = {excerpt(value)} is not supported in training: {REFUSED[key][1]}"
            raise Refusal(message, key, "unsupported_value")
        if key == "chat_template_kwargs":
            if not isinstance(value, dict) or not chat.agrees_with(value):
                raise Refusal(f"{key} must agree with the run's data.chat_template_args", key, "unsupported_value")
        elif key not in {*ChatRequest.model_fields, *OVERRIDDEN, *BOOKKEEPING, *REFUSED}:
            raise Refusal(f"the parameter {excerpt(key)} is not supported; remove it", key, "unsupported_parameter")
    if body.get("tool_choice", "auto") not in ("auto", "none"):
        message = f"a forced tool_choice is not supported in training: {_BIASES}"
        raise Refusal(message, "tool_choice", "unsupported_value")


def _messages(given: Messages) -> Messages:
    entries = [repaired(_without_clients_keys(message)) for message in given]
    for entry in entries:
        if entry.get("role") in ("assistant", "tool") and entry.get("content") is None:
            entry["content"] = ""
    try:
        messages = checked_messages(entries, "messages")
        assert isinstance(messages, list)
        if any("weight" in message for message in messages):
            raise InputError("a message is marked as not to be learnt, but every reply is trained; remove the mark")
        as_prompt(messages, "messages")
    except HoldsNoText:
        raise Refusal("the messages in messages hold no text", "messages") from None
    except InputError as error:
        raise Refusal(str(error), "messages") from None
    return messages


def _without_clients_keys(given: Any) -> Any:
    """For a message, and for its calls and their functions. Clients also list empty fields, such as `images: []`."""
    if not isinstance(given, dict):
        return given
    filled = {key: value for key, value in given.items() if key == "content" or value not in ("", [], {})}
    kept = {key: value for key, value in filled.items() if key not in _CLIENTS_KEYS}
    if isinstance(kept.get("tool_calls"), list):
        kept["tool_calls"] = [_without_clients_keys(call) for call in kept["tool_calls"]]
    if "function" in kept:
        kept["function"] = _without_clients_keys(kept["function"])
    return kept


@dataclass
class Completion:
    id: str
    created: int
    message: Message  # as chat templates take it
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int

    def whole(self) -> dict[str, Any]:
        choice = {"index": 0, "message": self._message(), "logprobs": None, "finish_reason": self.finish_reason}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def events(self, stream_options: Any) -> Iterator[str]:
        """They are all sent at once, since only a whole response can be parsed and cut at a stop string."""
        head = self._head("chat.completion.chunk")
        message = self._message()
        deltas: list[dict[str, Any]] = [{"role": "assistant", "content": None if message["content"] is None else ""}]
        deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
        for index, call in enumerate(message.get("tool_calls", [])):
            deltas.append({"tool_calls": [call | {"index": index}]})
        choices: list[dict[str, Any]] = [{"delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": self.finish_reason})
        chunks = [head | {"choices": [{"index": 0} | choice]} for choice in choices]
        if isinstance(stream_options, dict) and stream_options.get("include_usage"):
            chunks.append(head | {"choices": [], "usage": self._usage()})
        yield from (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        yield "data: [DONE]\n\n"

    def _head(self, kind: str) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": self.created, "model": MODEL_NAME}

    def _message(self) -> dict[str, Any]:
        if "tool_calls" not in self.message:
            return self.message
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in self.message["tool_calls"]
        ]
        return self.message | {"content": self.message["content"] or None, "tool_calls": calls}

    def _usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}
