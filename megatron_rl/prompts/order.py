"""Hands out positions in the run's order of prompts, which goes on through the epochs.

A position always names the same row. A place is a turn in training, and under weights it belongs to one source: when a
row is passed over, the place goes to that source's next row, whose position then lies ahead of the place.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from megatron_rl.data.batch import UsedPrompts
from megatron_rl.prompts.mixture import Mixture, position_of_turn, weighted_turn
from megatron_rl.runtime.errors import RunError


class OrderPlace(NamedTuple):
    number: int
    passed_over: tuple[int, ...]  # by each source up to here
    instead_of: list[int]  # the positions that were passed over for this place


class PromptOrder:
    def __init__(
        self, used: UsedPrompts, mixture: Mixture | None = None, is_usable: Callable[[int], bool] = lambda _: True
    ) -> None:
        self.mixture = mixture
        self.is_usable = is_usable
        self.weights = mixture.weights if mixture and mixture.weights else [1.0]
        self.used = used._replace(retired=None)  # which `is_usable` answers for
        self.ahead = set(used.ahead)
        self.places: dict[int, OrderPlace] = {}  # by position, from the first that is not used up
        self.next_place = used.taken
        has_same_sources = len(used.passed_over) == len(self.weights)  # a resume may be allowed other data
        self.passed_over = list(used.passed_over) if has_same_sources else [0] * len(self.weights)

    def take(self, count: int) -> list[int]:
        positions: list[int] = []
        while len(positions) < count:
            position = self._fill_next_place()
            if position not in self.ahead:
                positions.append(position)
        return positions

    def use_up(self, positions: Iterable[int]) -> UsedPrompts:
        """Call when their step goes to the trainer. A resume takes every other position again."""
        self.ahead.update(positions)
        for position, place in list(self.places.items()):
            if position not in self.ahead:
                break
            self.ahead.remove(position)
            del self.places[position]
            self.used = UsedPrompts(place.number + 1, (), place.passed_over if any(place.passed_over) else ())
        return self.used._replace(ahead=tuple(sorted(self.ahead)))

    def _fill_next_place(self) -> int:
        missed: list[int] = []
        while True:
            source, turn = weighted_turn(self.weights, self.next_place)
            position = position_of_turn(self.weights, source, turn + self.passed_over[source])
            if position in self.ahead or self.is_usable(position):
                break
            missed.append(position)
            self._require_a_usable_row(source, len(missed))
            if len(self.weights) > 1:
                self.passed_over[source] += 1
            else:  # the next place is the same source's anyway
                self.next_place += 1
        self.places[position] = OrderPlace(self.next_place, tuple(self.passed_over), missed)
        self.next_place += 1
        return position

    def _require_a_usable_row(self, source: int, missed: int) -> None:
        assert self.mixture
        pool = self.mixture.by_source[source] if self.mixture.weights else self.mixture.everything
        if missed >= 2 * len(pool):  # so many in a row hold a whole epoch, wherever they began
            paths = ", ".join(dict.fromkeys(str(part.source.path) for part in pool.parts))
            raise RunError(
                f"data.train: no row of {paths} can be used, since each is too long, has no answer or cannot be "
                "rendered; the warnings above say which. Fix the rows, or remove the source"
            )
