"""Finds the earlier call that a request goes on from, so that its sampled ids can be used again."""

import copy
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from megatron_rl.chat.conversation import Conversation
from megatron_rl.chat.template import Chat
from megatron_rl.chat.tool_turns import advance_past_calls, with_calls_that_render
from megatron_rl.chat.tools import Tools
from megatron_rl.data.environment import Message, Messages, Response

KEPT_PARENTS = 3  # so that a side call, such as to a critic, does not make the main line start from its root again


@dataclass(eq=False)
class Context:
    """The prompt of one call. It soon gives up its ids once it has been continued, or memory would be quadratic."""

    earlier: "Exchange | None"
    messages: Messages  # after the earlier call's prompt, beginning with its reply as the client sent it back
    digest: bytes  # of the tools and all messages
    conversation: Conversation | None = None


@dataclass
class Exchange:
    context: Context
    response: Response
    reasoning: str
    call_ids: list[str]


class CallHistory:
    def __init__(self, chat: Chat, follow_template: bool) -> None:
        self.chat = chat
        self.follow_template = follow_template
        self.exchanges: dict[tuple[bytes, str], list[Exchange]] = {}  # by the prompt's digest, and the reply
        self.parents: list[Context] = []  # the last that were continued

    def context_for(self, messages: Messages, tools: Tools | None) -> Context:
        """Any history is accepted. One that no earlier call explains is rendered afresh."""
        digests = self._digests(messages, tools)
        context = Context(None, messages, digests[-1])
        for place in reversed(range(1, len(messages) - 1)):
            reply = messages[place]
            if reply["role"] != "assistant" or messages[place + 1]["role"] == "assistant":
                continue
            if earlier := _meant(reply, self.exchanges.get((digests[place], _said(reply)), [])):
                context = Context(earlier, messages[place:], digests[-1])
                break
        context.conversation = self._conversation(context, tools)
        if context.earlier:
            self._continued(context.earlier.context)
        return context

    def remember(self, context: Context, response: Response, reply: Message, withheld: str) -> None:
        """Call when the reply has gone out. Its ids include the `withheld` stop string, which a client may put back."""
        if context.messages[-1]["role"] == "assistant":  # a prefill comes back as part of another message
            context.conversation = None
            return
        reasoning = reply.get("reasoning_content", "")
        exchange = Exchange(context, Response(response.text, response.tokens), reasoning, _call_ids(reply))
        endings = {withheld} if self.follow_template else {withheld, ""}
        for ending in endings:
            said = _said(reply | {"content": reply["content"] + ending})
            self.exchanges.setdefault((context.digest, said), []).append(exchange)

    def _continued(self, parent: Context) -> None:
        self.parents = [*(other for other in self.parents if other is not parent), parent]
        if len(self.parents) > KEPT_PARENTS:
            self.parents.pop(0).conversation = None

    def _conversation(self, context: Context, tools: Tools | None) -> Conversation:
        """Goes back to a prompt whose ids are kept, or to the first, and from there through the same turns again."""
        chain = [context]
        while chain[-1].conversation is None and chain[-1].earlier:
            chain.append(chain[-1].earlier.context)
        first = chain.pop()
        conversation = copy.copy(first.conversation) or Conversation(
            self.chat, with_calls_that_render(self.chat, first.messages), self.follow_template, tools, is_trusted=False
        )
        for later in reversed(chain):
            assert later.earlier
            feedback = with_calls_that_render(self.chat, later.messages[1:])
            advance_past_calls(conversation, later.earlier.response, feedback, later.messages[0])
        return conversation

    def _digests(self, messages: Messages, tools: Tools | None) -> list[bytes]:
        """The n-th covers the tools and the first n messages."""
        running = hashlib.sha256(json.dumps(tools, sort_keys=True).encode())
        digests = [running.digest()]
        for message in messages:
            described: Any = message
            if message["role"] == "assistant":  # under `keep`, reasoning that a client drops stays in the context
                reasoning = message.get("reasoning_content", "") if self.follow_template else ""
                described = [_said(message), reasoning.strip()]
            running.update(json.dumps(described, sort_keys=True, default=str).encode())
            digests.append(running.digest())
        return digests


def _meant(reply: Message, alike: list[Exchange]) -> Exchange | None:
    """Which of several samples that say the same a client has sent back, if that can be told."""
    reasoning = reply.get("reasoning_content", "").strip()
    alike = [exchange for exchange in alike if reasoning in ("", exchange.reasoning)]
    alike = [exchange for exchange in alike if exchange.call_ids == _call_ids(reply)] or alike
    return alike[-1] if len({exchange.reasoning for exchange in alike}) == 1 else None


def _call_ids(reply: Message) -> list[str]:
    return [call["id"] for call in reply.get("tool_calls", [])]


def _said(reply: Message) -> str:
    """Without what clients change on the way: spaces at the ends, ids, and the spelling of arguments."""
    calls = [call["function"] for call in reply.get("tool_calls", [])]
    return json.dumps([reply["content"].strip(), calls], sort_keys=True, default=str)
