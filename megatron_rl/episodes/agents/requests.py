"""Reads a request for a chat completion, and refuses what training cannot honour."""

import json
from dataclasses import dataclass
from typing import Any

from megatron_rl.chat.messages import as_prompt, checked_messages, repaired
from megatron_rl.chat.template import Chat
from megatron_rl.chat.tools import Tools, checked_tools
from megatron_rl.data.environment import Messages
from megatron_rl.runtime.errors import InputError, excerpt

MOST_STOPS = 64
HONOURED = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "stop"),
    *("max_tokens", "max_completion_tokens", "stream", "stream_options"),
}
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


@dataclass
class ChatRequest:
    messages: Messages
    tools: Tools | None
    may_call_tools: bool
    one_call_only: bool
    stops: list[str]
    most_tokens: int | None
    streams: bool
    streams_usage: bool


def read_request(data: bytes, chat: Chat) -> ChatRequest:
    try:
        if not isinstance(body := json.loads(data), dict):
            raise Refusal("the body must be a JSON object")
        return _request({key: value for key, value in body.items() if value is not None}, chat)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not valid JSON, or is nested too deeply: {error}") from None


def _request(body: dict[str, Any], chat: Chat) -> ChatRequest:
    _refuse_what_cannot_be_honoured(body, chat)
    stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop", [])
    if not isinstance(stops, list) or len(stops) > MOST_STOPS or not all(isinstance(stop, str) for stop in stops):
        raise Refusal(f"stop must be a text, or a list of up to {MOST_STOPS}", "stop")
    limits = {key: body[key] for key in ("max_tokens", "max_completion_tokens") if key in body}
    for key, limit in limits.items():
        if type(limit) is not int or limit < 1:
            raise Refusal(f"{key} must be a whole number from 1, not {excerpt(limit)}", key)
    tools = _tools(body.get("tools", []))
    options = body.get("stream_options")
    may_call_tools = bool(tools) and body.get("tool_choice") != "none"
    return ChatRequest(
        messages=_messages(body.get("messages")),
        tools=tools,
        may_call_tools=may_call_tools,
        one_call_only=may_call_tools and body.get("parallel_tool_calls") is False,
        stops=[stop for stop in stops if stop],
        most_tokens=min(limits.values(), default=None),
        streams=bool(body.get("stream")),
        streams_usage=isinstance(options, dict) and bool(options.get("include_usage")),
    )


def _refuse_what_cannot_be_honoured(body: dict[str, Any], chat: Chat) -> None:
    for key, value in body.items():
        if key in REFUSED and value != REFUSED[key][0]:
            raise Refusal(
                f"{key} = {excerpt(value)} is not supported in training: {REFUSED[key][1]}", key, "unsupported_value"
            )
        if key == "chat_template_kwargs":
            if not isinstance(value, dict) or not chat.agrees_with(value):
                raise Refusal(f"{key} must agree with the run's data.chat_template_args", key, "unsupported_value")
        elif key not in HONOURED | OVERRIDDEN | BOOKKEEPING | REFUSED.keys():
            raise Refusal(f"the parameter {excerpt(key)} is not supported; remove it", key, "unsupported_parameter")
    if body.get("tool_choice", "auto") not in ("auto", "none"):
        raise Refusal(
            f"a forced tool_choice is not supported in training: {_BIASES}", "tool_choice", "unsupported_value"
        )


def _tools(given: Any) -> Tools | None:
    try:
        return checked_tools(given, "tools")
    except InputError as error:
        raise Refusal(str(error), "tools") from None


def _messages(given: Any) -> Messages:
    if not isinstance(given, list) or not given or not all(isinstance(message, dict) for message in given):
        raise Refusal("messages must be a list of one or more objects", "messages")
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
    except InputError as error:
        raise Refusal(str(error).removesuffix("; remove the row"), "messages") from None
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
