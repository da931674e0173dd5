"""Ends a generation at a text. Servers have no tokenizer, so they generate in pieces, and the ids are cut here."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron_rl.chat.template import Chat
from megatron_rl.chat.tool_calls import ResponseParser
from megatron_rl.servers.replies import Generation

PIECE_TOKENS = 256  # or a quarter of the response so far. At most one piece is generated in vain

# (the response's tokens so far, how many more at most) -> those that follow
type Generate = Callable[[list[int], int], Awaitable[Generation]]


@dataclass
class Stops:
    anywhere: Sequence[str] = ()
    one_call: ResponseParser | None = None  # if the response ends with the first call that this parser finds
    begins_in_reasoning: bool = False

    def first_in(self, chat: Chat, tokens: list[int], is_complete: bool) -> tuple[int, str] | None:
        """How many of the tokens stay, and the text that ends them."""
        text = chat.decode(tokens, special=True)
        found = [(text.find(stop) + len(stop), stop) for stop in self.anywhere if stop in text]
        if self.one_call and self.one_call.call_ending:
            answer = chat.reasoning.split(text, self.begins_in_reasoning)[1]
            if call := self.one_call.up_to_first_call(answer, is_complete):
                found.append((len(text) - len(answer) + len(call), self.one_call.call_ending))
        if not found:
            return None
        kept = text[: min(found)[0]]
        length = bisect_left(range(len(tokens)), True, key=lambda n: chat.decode(tokens[:n], True).startswith(kept))
        reached = len(chat.decode(tokens[:length], special=True))  # the last token may complete several
        return length, min((end - len(stop), stop) for end, stop in found if end <= max(reached, len(kept)))[1]


async def generate_until(
    generate: Generate, chat: Chat, stops: Stops, most_tokens: int
) -> tuple[Generation, str | None]:
    """Also returns the stop string that ended it. The token that completes one stays whole, whatever else it holds."""
    if not (stops.anywhere or stops.one_call):
        return await generate([], most_tokens), None
    whole = await generate([], min(PIECE_TOKENS, most_tokens))
    while True:
        tokens = whole.tokens.tolist()
        is_complete = not whole.truncated or len(tokens) >= most_tokens
        if found := stops.first_in(chat, tokens, is_complete):
            length, stop = found
            return _cut(whole, length), stop
        if is_complete:
            return whole, None
        piece = await generate(tokens, min(max(PIECE_TOKENS, len(tokens) // 4), most_tokens - len(tokens)))
        whole = _joined(whole, piece)


def _joined(first: Generation, second: Generation) -> Generation:
    """The second's input columns cover the first's tokens too, which were part of its prompt."""
    columns = {name: np.concatenate([values, second.columns[name]]) for name, values in first.columns.items()}
    tokens = np.concatenate([first.tokens, second.tokens])
    version = min(first.version, second.version)
    return Generation(tokens, columns, second.truncated, version, first.server, second.input_columns)


def _cut(whole: Generation, length: int) -> Generation:
    surplus = len(whole.tokens) - length
    return replace(
        whole,
        tokens=whole.tokens[:length].copy(),
        columns={name: values[:length].copy() for name, values in whole.columns.items()},
        input_columns={name: rows[: len(rows) - surplus] for name, rows in whole.input_columns.items()},
        truncated=False,
        texts=None,
    )
