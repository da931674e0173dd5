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
    addition: str = ""  # that the client has written after that reply, in the same message
    conversation: Conversation | None = None


@dataclass
class Exchange:
    context: Context
    response: Response
    reply: Message
    stopped_at: str | None  # its content with the stop string, if one has left its turn open

    @property
    def reasoning(self) -> str:
        return str(self.reply.get("reasoning_content", ""))


class CallHistory:
    def __init__(self, chat: Chat, follow_template: bool) -> None:
        self.chat = chat
        self.follow_template = follow_template
        self.exchanges: dict[tuple[bytes, str], list[Exchange]] = {}  # by the prompt's digest, and the reply
        self.replies: dict[bytes, list[Exchange]] = {}  # the same, by the prompt's digest alone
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
            if reworded := _reworded(reply, self.replies.get(digests[place], [])):
                earlier, reply, addition = reworded
                context = Context(earlier, [reply, *messages[place + 1 :]], digests[-1], addition)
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
        exchange = Exchange(context, response, reply, reply["content"] + withheld if withheld else None)
        self.replies.setdefault(context.digest, []).append(exchange)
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
            response = later.earlier.response
            if later.addition:
                response = conversation.with_addition(response, later.addition)
            advance_past_calls(conversation, response, feedback, later.messages[0])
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
    alike = [exchange for exchange in alike if _call_ids(exchange.reply) == _call_ids(reply)] or alike
    return alike[-1] if len({exchange.reasoning for exchange in alike}) == 1 else None


def _reworded(message: Message, exchanges: list[Exchange]) -> tuple[Exchange, Message, str] | None:
    """For a client that keeps its history as text, as smolagents does: the call, its reply, and what was added to it.

    Such a client spells a reply's calls in its own way, ids included, or goes on writing after its stop string.
    """
    if "tool_calls" in message:
        return None
    text = message["content"].strip()
    for exchange in reversed(exchanges):
        ids = _call_ids(exchange.reply)
        if ids and all(name in text for name in ids) and text.startswith(exchange.reply["content"].strip()):
            return exchange, exchange.reply, ""
        opening = (exchange.stopped_at or "").lstrip()
        if opening and not ids and text.startswith(opening):
            return exchange, message, message["content"].lstrip().removeprefix(opening)
    return None


def _call_ids(reply: Message) -> list[str]:
    return [call["id"] for call in reply.get("tool_calls", [])]


def _said(reply: Message) -> str:
    """Without what clients change on the way: spaces at the ends, ids, and the spelling of arguments."""
    calls = [call["function"] for call in reply.get("tool_calls", [])]
    return json.dumps([reply["content"].strip(), calls], sort_keys=True, default=str)
