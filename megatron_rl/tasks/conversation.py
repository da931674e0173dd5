"""An episode's growing prompt. Sampled ids are carried over between turns, never tokenised again."""

import re
import uuid

from megatron_rl.tasks.chat import Chat
from megatron_rl.tasks.environment import Messages, Response, SampledResponse
from megatron_rl.tasks.messages import Tools

ENDING_CHARACTERS = 32  # of a response, by which it is recognised in the rendered conversation


class Conversation:
    """`tokens` is the prompt of the next turn."""

    def __init__(
        self, chat: Chat, prompt: str | Messages, follow_template: bool = True, tools: Tools | None = None
    ) -> None:
        self.chat, self.follow_template, self.tools = chat, follow_template, tools
        self.messages = chat.messages(prompt)
        self.opening = _without_prefill(self.messages)
        self.text = chat.render(self.messages, tools)
        self.tokens = chat.encode_first(self.text)
        self.literals: dict[str, str] = {}  # placeholder -> text that spells a special token

    def response(self, tokens: list[int], truncated: bool, texts: tuple[str, str] | None = None) -> SampledResponse:
        """`texts` are those of `Chat.decode_response`, if a worker has made them already."""
        text, with_marks = texts or self.chat.decode_response(tokens)
        prefill = self.messages[-1]["content"] if self.messages[-1]["role"] == "assistant" else ""
        opened = "<think>" if self.text.rstrip().endswith("<think>") and "<think>" not in prefill else ""
        message = opened + prefill + with_marks
        return SampledResponse(text, tokens, truncated, self.text, self.tokens, message)

    def advance(self, response: Response, feedback: str) -> None:
        spoken = self._protect(response.text)
        asked = {"role": "user", "content": self._protect(feedback.encode(errors="replace").decode())}
        earlier = _without_prefill(self.messages)
        prefill = self.messages[-1]["content"] if len(earlier) < len(self.messages) else ""
        self.messages = [*earlier, {"role": "assistant", "content": prefill + spoken}, asked]
        text = self.chat.render(self.messages, self.tools)
        # Templates often trim a message, which is no reason to lose the sampled ids.
        rewritten = not (text.startswith(self.text) and text[len(self.text) :].lstrip().startswith(spoken.strip()))
        self.text = text
        between = None if rewritten and self.follow_template else self._text_after(spoken, earlier, asked)
        if between is None:
            self.tokens = self._encode(text)
            return
        closing = self.chat.decode(response.tokens[-1:], special=True)
        if closing in self.chat.special:  # the model has already written the template's end of turn
            between = re.sub(rf"^\s*{re.escape(closing)}", "", between)
        self.tokens = [*self.tokens, *response.tokens, *self._encode(between)]

    def _text_after(self, spoken: str, earlier: Messages, asked: dict[str, str]) -> str | None:
        """What the template writes after the newest response, or None if it leaves responses out.

        That seldom depends on the turns before, so it is first tried with only the opening messages.
        """
        between = self._text_after_a_marker(self.opening, asked)
        endings = (spoken[-ENDING_CHARACTERS:], spoken.strip()[-ENDING_CHARACTERS:])
        if between is not None and spoken.strip() and any(self.text.endswith(end + between) for end in endings):
            return between
        return self._text_after_a_marker(earlier, asked)

    def _text_after_a_marker(self, earlier: Messages, asked: dict[str, str]) -> str | None:
        marker = uuid.uuid4().hex
        text = self.chat.render([*earlier, {"role": "assistant", "content": marker}, asked], self.tools)
        _, found, after = text.partition(marker)
        return after if found else None

    def _protect(self, text: str) -> str:
        if not self.chat.spells_special_token(text):
            return text
        self.literals[placeholder := uuid.uuid4().hex] = text
        return placeholder

    def _encode(self, text: str) -> list[int]:
        parts = re.split(f"({'|'.join(self.literals)})", text) if self.literals else [text]
        return [i for part in parts for i in self.chat.encode(self.literals.get(part, part), part in self.literals)]


def _without_prefill(messages: Messages) -> Messages:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages
