"""Hands out positions in the run's order of prompts, which goes on through the epochs."""

import itertools
from collections.abc import Callable, Iterable

from megatron_rl.data.batch import UsedPrompts


class PromptOrder:
    def __init__(self, used: UsedPrompts, is_usable: Callable[[int], bool] = lambda _: True) -> None:
        self.taken, self.ahead, self.is_usable = used.taken, set(used.ahead), is_usable
        self.unused = itertools.filterfalse(set(used.ahead).__contains__, itertools.count(used.taken))

    def take(self, count: int) -> list[int]:
        positions: list[int] = []
        while len(positions) < count:
            if self.is_usable(position := next(self.unused)):
                positions.append(position)
            else:  # no resume would take it either
                self.ahead.add(position)
        return positions

    def use_up(self, positions: Iterable[int]) -> UsedPrompts:
        """Call when their step goes to the trainer. A resume takes every other position again."""
        self.ahead.update(positions)
        while self.taken in self.ahead:
            self.ahead.remove(self.taken)
            self.taken += 1
        return UsedPrompts(self.taken, tuple(sorted(self.ahead)))
