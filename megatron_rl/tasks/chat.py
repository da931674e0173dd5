"""From messages to token ids. Sampled ids are carried over between turns, never tokenised again."""

import json
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_rl.config.schema import DataConfig
from megatron_rl.errors import InputError, suggestion
from megatron_rl.tasks.environment import Messages, Response


class Chat:
    def __init__(self, folder: Path, data: DataConfig, stop_tokens: Sequence[str | int] = ()) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        if not any(folder.glob("tokenizer*")):
            raise InputError(f"{folder} has no tokenizer files; save the tokenizer beside the weights")
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise InputError(f"cannot load the tokenizer in {folder}: {error}") from None
        if data.chat_template and not self.tokenizer.chat_template:
            raise InputError(f"the tokenizer in {folder} has no chat template; set data.chat_template=false")
        read = {*re.findall(r"\w+", str(self.tokenizer.chat_template)), "chat_template", "tools", "documents"}
        if "chat_template" not in data.chat_template_args and (unread := sorted(set(data.chat_template_args) - read)):
            hint = suggestion(unread[0], read) or "; remove it"
            raise InputError(f"data.chat_template_args: this model's template never reads {unread[0]}{hint}")
        self.data = data
        added = self.tokenizer.added_tokens_decoder.values()
        self.special = sorted(
            {token.content for token in added if token.special} | {*self.tokenizer.all_special_tokens}
        )
        self.stop_ids = sorted(
            {*_end_ids(folder), self.tokenizer.eos_token_id, *map(self._stop_id, stop_tokens)} - {None}
        )
        self._template_bytes = len(self.render(self.messages("x")).encode())

    def messages(self, prompt: str | Messages) -> Messages:
        if not isinstance(prompt, str) and not self.data.chat_template:
            raise InputError("a prompt made of messages needs data.chat_template: true")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.data.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.data.system_prompt})
        return messages

    def render(self, messages: Messages) -> str:
        if not self.data.chat_template:
            return "".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self.data.chat_template_args
            )
        except Exception as error:
            raise InputError(f"the chat template refuses these messages: {error}") from None

    def encode(self, text: str, literal: bool = False) -> list[int]:
        """With `literal`, text that spells a special token stays text."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=literal)

    def encode_first(self, text: str) -> list[int]:
        """A template brings its own BOS, and already formatted text may too."""
        bos = self.tokenizer.bos_token
        if self.data.chat_template or (bos and text.startswith(bos)):
            return self.encode(text)
        return self.tokenizer.encode(text)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def fits(self, prompt: str | Messages, limit: int) -> bool:
        messages = self.messages(prompt)
        # A token takes at least one byte, so most prompts need no tokenising.
        if sum(len(str(message).encode()) + self._template_bytes for message in messages) <= limit:
            return True
        return len(self.encode_first(self.render(messages))) <= limit

    def _stop_id(self, token: str | int) -> int:
        ids = self.encode(token) if isinstance(token, str) else [token]
        if len(ids) != 1 or ids[0] >= len(self.tokenizer):
            raise InputError(f"rollout.stop_tokens: {token!r} is not a single token of this tokenizer")
        return ids[0]


def _end_ids(folder: Path) -> list[int]:
    ids: list[Any] = []
    for file in (folder / "config.json", folder / "generation_config.json"):
        value = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
        ids += value if isinstance(value, list) else [value]
    return ids


class Conversation:
    """`tokens` is the prompt of the next turn."""

    def __init__(self, chat: Chat, prompt: str | Messages, follow_template: bool = True) -> None:
        self.chat, self.follow_template = chat, follow_template
        self.messages = chat.messages(prompt)
        self.text = chat.render(self.messages)
        self.tokens = chat.encode_first(self.text)
        self.literals: dict[str, str] = {}  # placeholder -> text that spells a special token

    def advance(self, response: Response, feedback: str) -> None:
        spoken = self._protect(response.text)
        asked = {"role": "user", "content": self._protect(feedback.encode(errors="replace").decode())}
        earlier, self.messages = self.messages, [*self.messages, {"role": "assistant", "content": spoken}, asked]
        text = self.chat.render(self.messages)
        # Templates often trim a message, which is no reason to lose the sampled ids.
        rewritten = not (text.startswith(self.text) and text[len(self.text) :].lstrip().startswith(spoken.strip()))
        self.text = text
        marker = uuid.uuid4().hex
        _, found, between = self.chat.render([*earlier, {"role": "assistant", "content": marker}, asked]).partition(
            marker
        )
        if not found or (rewritten and self.follow_template):
            self.tokens = self._encode(text)
            return
        closing = self.chat.decode(response.tokens[-1:], special=True)
        if closing in self.chat.special:  # the model has already written the template's end of turn
            between = re.sub(rf"^\s*{re.escape(closing)}", "", between)
        self.tokens = [*self.tokens, *response.tokens, *self._encode(between)]

    def _protect(self, text: str) -> str:
        if not any(token in text for token in self.chat.special):
            return text
        self.literals[placeholder := uuid.uuid4().hex] = text
        return placeholder

    def _encode(self, text: str) -> list[int]:
        parts = re.split(f"({'|'.join(self.literals)})", text) if self.literals else [text]
        return [i for part in parts for i in self.chat.encode(self.literals.get(part, part), part in self.literals)]
