"""Finds the earlier call that a request goes on from, so that its sampled ids can be used again."""

import copy
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from megatron_rl.tasks.chat import Chat
from megatron_rl.tasks.conversation import Conversation
from megatron_rl.tasks.environment import Message, Messages, Response
from megatron_rl.tasks.messages import Tools


@dataclass
class Context:
    """The prompt of one call. Only those that nothing has continued keep their ids, or memory would be quadratic."""

    earlier: "Exchange | None"
    messages: Messages  # after the earlier call's prompt, beginning with its reply as the client sent it back
    digest: bytes  # of the tools and all messages
    conversation: Conversation | None


@dataclass
class Exchange:
    context: Context
    response: Response
    reasoning: str


class History:
    def __init__(self, chat: Chat, follow_template: bool) -> None:
        self.chat, self.follow_template = chat, follow_template
        self.exchanges: dict[tuple[bytes, str], Exchange] = {}  # by the digest of the prompt, and the reply

    def context_for(self, messages: Messages, tools: Tools | None) -> Context:
        """Any history is accepted. One that no earlier call explains is rendered afresh."""
        digests = self._digests(messages, tools)
        for place in reversed(range(1, len(messages) - 1)):
            reply = messages[place]
            if reply["role"] != "assistant" or messages[place + 1]["role"] == "assistant":
                continue
            earlier = self.exchanges.get((digests[place], _said(reply)))
            if earlier and reply.get("reasoning_content", "").strip() in ("", earlier.reasoning):
                context = Context(earlier, messages[place:], digests[-1], None)
                context.conversation, earlier.context.conversation = self._conversation(context, tools), None
                return context
        context = Context(None, messages, digests[-1], None)
        context.conversation = self._conversation(context, tools)
        return context

    def remember(self, context: Context, response: Response, reply: Message) -> None:
        """Call when the reply has gone out. A client may send it back with its stop string or without."""
        exchange = Exchange(context, Response(response.text, response.tokens), reply.get("reasoning_content", ""))
        if context.messages[-1]["role"] == "assistant":  # a prefill comes back as part of another message
            context.conversation = None
            return
        for ending in {"", response.stop_string or ""}:
            self.exchanges[context.digest, _said(reply | {"content": reply["content"] + ending})] = exchange

    def _conversation(self, context: Context, tools: Tools | None) -> Conversation:
        """Goes back to a prompt whose ids are kept, or to the first, and from there through the same turns again."""
        chain = [context]
        while chain[-1].conversation is None and chain[-1].earlier:
            chain.append(chain[-1].earlier.context)
        first = chain.pop()
        conversation = copy.copy(first.conversation) or Conversation(
            self.chat, first.messages, self.follow_template, tools, is_trusted=False
        )
        for later in reversed(chain):
            assert later.earlier
            conversation.advance(later.earlier.response, later.messages[1:], later.messages[0])
        return conversation

    def _digests(self, messages: Messages, tools: Tools | None) -> list[bytes]:
        """The n-th covers the tools and the first n messages."""
        running = hashlib.sha256(json.dumps(tools, sort_keys=True).encode())
        digests = [running.digest()]
        for message in messages:
            described: Any = message
            if message["role"] == "assistant":  # under `keep`, reasoning that a client drops stays in the context
                described = [_said(message), message.get("reasoning_content", "").strip() * self.follow_template]
            running.update(json.dumps(described, sort_keys=True, default=str).encode())
            digests.append(running.digest())
        return digests


def _said(reply: Message) -> str:
    """Without what clients change on the way: spaces at the ends, ids, and the spelling of arguments."""
    functions = [call.get("function", call) for call in reply.get("tool_calls", [])]
    calls = [[own.get("name"), own.get("arguments") or {}] if isinstance(own, dict) else own for own in functions]
    return json.dumps([reply["content"].strip(), calls], sort_keys=True, default=str)
