"""OpenAI's Chat Completions API."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field

from megatron_rl.data.environment import Message
from megatron_rl.episodes.agents.protocols import base
from megatron_rl.episodes.agents.protocols.base import BIASES, Completion, Json, ModelRequest, Protocol, event

# The chat template decides on reasoning, and a prediction only makes a reply come sooner.
HARMLESS = ("reasoning_effort", "reasoning", "thinking", "verbosity", "prediction")
REFUSED = {
    "n": (1, "each call is one sample, and groups come from rollout.samples_per_prompt; make several calls"),
    "frequency_penalty": (0, BIASES),
    "presence_penalty": (0, BIASES),
    "repetition_penalty": (1, BIASES),
    "min_p": (0, BIASES),
    "logit_bias": ({}, BIASES),
    "logprobs": (False, "they are not returned; rollout.dump keeps them"),
    "top_logprobs": (0, "they are not computed"),
    "modalities": (["text"], "the model writes only text"),
    "functions": ([], "use tools"),
}
# Clients add these to a reply, which they then send back. They only repeat what its other keys say.
_CLIENTS_KEYS = ("parsed", "parsed_arguments", "provider_specific_fields")


class Parameters(BaseModel, strict=True):
    stop: str | base.Stops = Field([], description=f"must be a text, or a list of up to {base.MOST_STOPS}")
    max_tokens: base.TokenLimit = None
    max_completion_tokens: base.TokenLimit = None
    messages: list[dict[Any, Any]] = Field(min_length=1, description="must be a list of one or more objects")
    tools: Any = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: Any = None
    stream: bool = False


class ChatCompletions(Protocol):
    def request(self, body: Json) -> ModelRequest:
        given = self.parameters(body, Parameters, HARMLESS, REFUSED)
        messages = [_without_clients_keys(message) for message in given.messages]
        return ModelRequest(
            base.messages_of(messages, "messages", given.response_format),
            base.tools_of(given.tools),
            base.openai_tool_choice(given.tool_choice),
            given.parallel_tool_calls,
            stops=list(filter(None, [given.stop] if isinstance(given.stop, str) else given.stop)),
            most_tokens=min(filter(None, [given.max_tokens, given.max_completion_tokens]), default=None),
            stream=given.stream,
            body=body,
        )

    def reply(self, request: ModelRequest, completion: Completion) -> Json:
        choice = {"index": 0, "message": _message(completion), "logprobs": None, "finish_reason": _reason(completion)}
        return _head(completion, "chat.completion") | {"choices": [choice], "usage": _usage(completion)}

    def events(self, request: ModelRequest, completion: Completion) -> Iterator[str]:
        head = _head(completion, "chat.completion.chunk")
        message = _message(completion)
        deltas: list[Json] = [{"role": "assistant", "content": None if message["content"] is None else ""}]
        deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
        for index, call in enumerate(message.get("tool_calls", [])):
            deltas.append({"tool_calls": [call | {"index": index}]})
        choices: list[Json] = [{"delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": _reason(completion)})
        yield from (event(head | {"choices": [{"index": 0} | choice]}) for choice in choices)
        options = request.body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            yield event(head | {"choices": [], "usage": _usage(completion)})
        yield "data: [DONE]\n\n"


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


def _head(completion: Completion, kind: str) -> Json:
    return {"id": f"chatcmpl-{completion.id}", "object": kind, "created": completion.created, "model": base.MODEL_NAME}


def _reason(completion: Completion) -> str:
    if completion.is_truncated:
        return "length"
    return "tool_calls" if "tool_calls" in completion.message else "stop"


def _message(completion: Completion) -> Message:
    message = completion.message
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _usage(completion: Completion) -> dict[str, int]:
    counts = {"prompt_tokens": completion.prompt_tokens, "completion_tokens": completion.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}
