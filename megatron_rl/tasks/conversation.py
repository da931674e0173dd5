"""An episode's growing prompt. Sampled ids are carried over between turns, never tokenised again."""

import re
import uuid

from megatron_rl.tasks.chat import Chat
from megatron_rl.tasks.environment import Messages, Response, SampledResponse
from megatron_rl.tasks.messages import Tools


class Conversation:
    """`tokens` is the prompt of the next turn."""

    def __init__(
        self, chat: Chat, prompt: str | Messages, follow_template: bool = True, tools: Tools | None = None
    ) -> None:
        self.chat, self.follow_template, self.tools = chat, follow_template, tools
        self.messages = chat.messages(prompt)
        self.text = chat.render(self.messages, tools)
        self.tokens = chat.encode_first(self.text)
        self.literals: dict[str, str] = {}  # placeholder -> text that spells a special token

    def response(self, tokens: list[int], truncated: bool) -> SampledResponse:
        text = self.chat.decode(tokens)
        prefill = self.messages[-1]["content"] if self.messages[-1]["role"] == "assistant" else ""
        opened = "<think>" if self.text.rstrip().endswith("<think>") and "<think>" not in prefill else ""
        message = opened + prefill + (self.chat.decode_with_reasoning_marks(tokens) or text)
        return SampledResponse(text, tokens, truncated, self.text, self.tokens, message)

    def advance(self, response: Response, feedback: str) -> None:
        spoken = self._protect(response.text)
        asked = {"role": "user", "content": self._protect(feedback.encode(errors="replace").decode())}
        earlier, prefill = self.messages, ""
        if earlier[-1]["role"] == "assistant":
            earlier, prefill = earlier[:-1], earlier[-1]["content"]
        self.messages = [*earlier, {"role": "assistant", "content": prefill + spoken}, asked]
        text = self.chat.render(self.messages, self.tools)
        # Templates often trim a message, which is no reason to lose the sampled ids.
        rewritten = not (text.startswith(self.text) and text[len(self.text) :].lstrip().startswith(spoken.strip()))
        self.text = text
        marker = uuid.uuid4().hex
        marked = self.chat.render([*earlier, {"role": "assistant", "content": marker}, asked], self.tools)
        _, found, between = marked.partition(marker)
        if not found or (rewritten and self.follow_template):
            self.tokens = self._encode(text)
            return
        closing = self.chat.decode(response.tokens[-1:], special=True)
        if closing in self.chat.special:  # the model has already written the template's end of turn
            between = re.sub(rf"^\s*{re.escape(closing)}", "", between)
        self.tokens = [*self.tokens, *response.tokens, *self._encode(between)]

    def _protect(self, text: str) -> str:
        if not self.chat.spells_special_token(text):
            return text
        self.literals[placeholder := uuid.uuid4().hex] = text
        return placeholder

    def _encode(self, text: str) -> list[int]:
        parts = re.split(f"({'|'.join(self.literals)})", text) if self.literals else [text]
        return [i for part in parts for i in self.chat.encode(self.literals.get(part, part), part in self.literals)]
