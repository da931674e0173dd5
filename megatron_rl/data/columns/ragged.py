"""A column with several values for each token, such as the ids that top-p kept."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

# A loss sees this in place of a logprob where a row is shorter than the others. Its exponential is exactly 0, and
# unlike minus infinity it makes no NaN in a product or a difference.
ABSENT_LOGPROB = -1e4


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of any lengths, with no padding. It is sliced, masked and joined by rows, as an array is."""

    values: np.ndarray  # all rows, one after another
    lengths: np.ndarray  # int32

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Ragged":
        return cls(matrix.reshape(-1), np.full(len(matrix), matrix.shape[1], np.int32))

    @classmethod
    def of_empty_rows(cls, rows: int) -> "Ragged":
        return cls.of_matrix(np.empty((rows, 0), np.int32))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | np.ndarray) -> "Ragged":
        """Rows keep their order, so `rows` must not reorder or repeat any."""
        stays = np.zeros(len(self), bool)
        stays[rows] = True
        return self if stays.all() else Ragged(self.values[stays.repeat(self.lengths)], self.lengths[stays])

    @property
    def bounds(self) -> np.ndarray:
        """Where each row starts among the values, and where the last one ends."""
        return np.concatenate([[0], self.lengths.cumsum(dtype=np.int64)])

    @property
    def row_of_values(self) -> np.ndarray:
        return np.arange(len(self)).repeat(self.lengths)

    @property
    def width(self) -> int:
        return int(self.lengths.max(initial=0))

    def select(self, stays: np.ndarray) -> "Ragged":
        """The same rows, with only those of the values that are marked true."""
        lengths = np.bincount(self.row_of_values[stays], minlength=len(self)).astype(np.int32)
        return Ragged(self.values[stays], lengths)

    def padded(self, width: int, fill: float) -> np.ndarray:
        """[rows, width]. Longer rows are cut."""
        if (self.lengths == width).all():
            return self.values.reshape(len(self), width)
        matrix = np.full((len(self), max(width, self.width)), fill, self.values.dtype)
        matrix[np.arange(matrix.shape[1]) < self.lengths[:, None]] = self.values
        return np.ascontiguousarray(matrix[:, :width])

    def copy(self) -> "Ragged":
        return Ragged(self.values.copy(), self.lengths.copy())

    def tolist(self) -> list[list[Any]]:
        return [self.values[start:end].tolist() for start, end in pairwise(self.bounds)]

    def tobytes(self) -> bytes:
        return self.lengths.tobytes() + self.values.tobytes()


type Column = np.ndarray | Ragged  # one value or one row for each token


def join_rows[C: Column](parts: Iterable[C]) -> C:
    """One or more parts of a column."""
    given: list[Any] = list(parts)
    joined: Any
    if isinstance(given[0], Ragged):
        joined = Ragged(np.concatenate([p.values for p in given]), np.concatenate([p.lengths for p in given]))
    else:
        joined = np.concatenate(given)
    return joined
