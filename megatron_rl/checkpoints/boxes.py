"""Cuts a range of a flattened tensor into blocks of the tensor itself."""

import math
from collections.abc import Iterator
from typing import NamedTuple

BOX_ELEMENTS = 2**24  # a stored box is read whole, even by a rank that needs only one row of it


class Box(NamedTuple):
    """Elements that are consecutive in a flattened tensor, and also form a block of it."""

    first: int
    corner: tuple[int, ...]
    shape: tuple[int, ...]


def boxes(shape: tuple[int, ...], start: int, stop: int, largest: int = BOX_ELEMENTS) -> Iterator[Box]:
    """Covers the elements from `start` to `stop`: the rest of a row, then whole rows, then the start of a row."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within_row = divmod(start, row)
        rows = min(stop - start, largest) // row
        if rows and not within_row:
            yield Box(start, (index, *[0] * len(shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            end = min(stop, (index + 1) * row)
            for box in boxes(shape[1:], within_row, end - index * row, largest):
                yield Box(index * row + box.first, (index, *box.corner), (1, *box.shape))
            start = end
