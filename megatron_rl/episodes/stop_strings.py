"""Ends a generation at a text. Servers have no tokenizer, so they generate in pieces, and the ids are cut here."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from megatron_rl.chat.template import Chat
from megatron_rl.chat.tool_calls import ResponseParser
from megatron_rl.servers.generation import Generation

PIECE_TOKENS = 256  # or a quarter of the response so far. At most one piece is generated in vain

# (the response so far, how many more at most) -> those that follow
type Generate = Callable[[Generation | None, int], Awaitable[Generation]]


@dataclass
class Stops:
    anywhere: Sequence[str] = ()
    one_call: ResponseParser | None = None  # if the response ends with the first call that this parser finds
    begins_in_reasoning: bool = False
    forced: str = ""  # text of the response that stands in the prompt

    def first_in(self, chat: Chat, tokens: list[int], is_complete: bool) -> tuple[int, str] | None:
        """How many of the tokens stay, and the text that ends them."""
        text = chat.decode(tokens, special=True)
        found = [(text.find(stop) + len(stop), stop) for stop in self.anywhere if stop in text]
        if self.one_call and self.one_call.call_ending:
            answer = chat.reasoning.split(self.forced + text, self.begins_in_reasoning)[1]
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
        return await generate(None, most_tokens), None
    whole = await generate(None, min(PIECE_TOKENS, most_tokens))
    while True:
        tokens = whole.tokens.tolist()
        is_complete = not whole.truncated or len(tokens) >= most_tokens
        if found := stops.first_in(chat, tokens, is_complete):
            length, stop = found
            return whole.cut(length, truncated=False), stop
        if is_complete:
            return whole, None
        piece = await generate(whole, min(max(PIECE_TOKENS, len(tokens) // 4), most_tokens - len(tokens)))
        whole = whole.followed_by(piece)
