"""Finds a row's values by name, in any letter case and in any file format."""

import datetime
import functools
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, Self

from megatron_rl.data.cells import structured

type Row = dict[str, Any]

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!")
MISSING = object()
_EMPTY: tuple[Any, ...] = (None, "", [], {}, *SPREADSHEET_ERRORS)


class ClassLabel(int):
    """A value of such a column of `datasets`: the stored number, which code expects. As an answer, it is its name."""

    name: str

    def __new__(cls, number: int, name: str = "") -> Self:
        label = super().__new__(cls, number)
        label.name = name
        return label


def lookup(row: Any, path: str) -> Any:
    """By column name or dotted path, in any letter case. Gives MISSING when there is none."""
    if type(row) is not dict:
        row = structured(row)  # a CSV file holds nested values as text
    if isinstance(row, dict):
        if path in row:
            return row[path]
        head, dot, rest = path.partition(".")
        if dot and type(row.get(head)) is dict and rest in row[head]:  # as each of verl's rows has its answer
            return row[head][rest]
        if (name := spellings(tuple(row)).get(path.lower(), MISSING)) is not MISSING:
            return row[name]
    elif isinstance(row, list) and path.isdecimal() and int(path) < len(row):
        return row[int(path)]
    head, dot, rest = path.partition(".")
    return lookup(lookup(row, head), rest) if dot else MISSING


@functools.lru_cache(maxsize=256)
def spellings(names: tuple[Any, ...]) -> dict[str, Any]:
    """From a plain name to the first of these that spells it. Most rows of a file have the same names."""
    return {str(name).strip().lower(): name for name in reversed(names)}


def columns_of(keys: Iterable[str]) -> set[str]:
    """In lower case, the columns in which `lookup` may find these keys."""
    return {name for key in keys for name in (key.lower(), key.lower().partition(".")[0])}


def is_filled(value: Any) -> bool:
    return value is not MISSING and as_text(value) not in _EMPTY


def as_text(value: Any) -> Any:
    """Numbers and dates become text, so that every file format gives the same."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()  # pandas stores a date as a timestamp
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    if isinstance(value, int):
        return value.name if isinstance(value, ClassLabel) else str(value)
    if not math.isfinite(value):
        return None
    text = format(Decimal(str(value)), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text
