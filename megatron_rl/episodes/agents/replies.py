"""A completion in OpenAI's shapes, whole or as a stream."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_rl.data.environment import Message
from megatron_rl.episodes.agents.requests import Refusal


@dataclass
class Completion:
    id: str
    created: int
    model: str
    message: Message  # as chat templates take it
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int

    def whole(self) -> dict[str, Any]:
        choice = {"index": 0, "message": self._message(), "logprobs": None, "finish_reason": self.finish_reason}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def events(self, with_usage: bool) -> Iterator[str]:
        """They are all sent at once, since only a whole response can be parsed and cut at a stop string."""
        head = self._head("chat.completion.chunk")
        message = self._message()
        deltas: list[dict[str, Any]] = [{"role": "assistant", "content": None if message["content"] is None else ""}]
        deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
        deltas += [
            {"tool_calls": [call | {"index": index}]} for index, call in enumerate(message.get("tool_calls", []))
        ]
        choices: list[dict[str, Any]] = [{"delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": self.finish_reason})
        chunks = [head | {"choices": [{"index": 0} | choice]} for choice in choices]
        chunks += [head | {"choices": [], "usage": self._usage()}] if with_usage else []
        yield from (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        yield "data: [DONE]\n\n"

    def _head(self, kind: str) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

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


def error_body(refusal: Refusal) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}
