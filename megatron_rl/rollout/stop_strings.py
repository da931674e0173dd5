"""Ends a generation at a text. Servers have no tokenizer, so they generate in pieces, and the ids are cut here."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import numpy as np

from megatron_rl.servers.replies import Generation
from megatron_rl.tasks.chat import Chat

PIECE_TOKENS = 256  # or a quarter of the response so far. At most one piece is generated in vain

# (the response's tokens so far, how many more at most) -> those that follow
type Generate = Callable[[list[int], int], Awaitable[Generation]]


async def generate_until(
    generate: Generate, chat: Chat, stops: Sequence[str], most_tokens: int
) -> tuple[Generation, str | None]:
    """Also returns the stop string that ended it. The token that completes one stays whole, whatever else it holds."""
    if not stops:
        return await generate([], most_tokens), None
    whole = await generate([], min(PIECE_TOKENS, most_tokens))
    while True:
        tokens = whole.tokens.tolist()
        if _first_stop(chat, tokens, stops):
            length = bisect_left(range(len(tokens)), True, key=lambda n: bool(_first_stop(chat, tokens[:n], stops)))
            return _cut(whole, length), _first_stop(chat, tokens[:length], stops)
        if not whole.truncated or len(tokens) >= most_tokens:
            return whole, None
        piece = await generate(tokens, min(max(PIECE_TOKENS, len(tokens) // 4), most_tokens - len(tokens)))
        whole = _joined(whole, piece)


def _first_stop(chat: Chat, tokens: list[int], stops: Sequence[str]) -> str | None:
    text = chat.decode(tokens, special=True)
    return min((stop for stop in stops if stop in text), key=text.find, default=None)


def _joined(first: Generation, second: Generation) -> Generation:
    """The second's input columns cover the first's tokens too, which were part of its prompt."""
    columns = {name: np.concatenate([values, second.columns[name]]) for name, values in first.columns.items()}
    tokens, version = np.concatenate([first.tokens, second.tokens]), min(first.version, second.version)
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
