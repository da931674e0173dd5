"""Hands out positions in the run's order of prompts, which goes on through the epochs."""

import itertools
from collections.abc import Iterable

from megatron_rl.data.batch import UsedPrompts


class PromptOrder:
    def __init__(self, used: UsedPrompts) -> None:
        self.taken, self.ahead = used.taken, set(used.ahead)
        self.unused = itertools.filterfalse(set(used.ahead).__contains__, itertools.count(used.taken))

    def take(self, count: int) -> list[int]:
        return list(itertools.islice(self.unused, count))

    def use_up(self, positions: Iterable[int]) -> UsedPrompts:
        """Call when their step goes to the trainer. A resume takes every other position again."""
        self.ahead.update(positions)
        while self.taken in self.ahead:
            self.ahead.remove(self.taken)
            self.taken += 1
        return UsedPrompts(self.taken, tuple(sorted(self.ahead)))
