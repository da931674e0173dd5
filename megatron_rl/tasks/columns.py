"""Finds a row's values by name, and a file's prompt and answer columns."""

import datetime
import math
import re
from decimal import Decimal
from enum import Enum, auto
from typing import Any

from megatron_rl.config.schema import DataConfig
from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.tasks.messages import structured

PROMPT_KEYS = ("prompt", "messages", "question", "problem", "input", "query")
# An earlier tier wins: MATH has an answer beside its worked solution. Within a tier no name is the likelier one.
ANSWER_TIERS = (
    ("reward_model.ground_truth",),
    ("label", "answer", "ground_truth", "final_answer"),
    ("solution", "target"),
)
ANSWER_KEYS = tuple(key for tier in ANSWER_TIERS for key in tier)
SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!")
MISSING = object()
_PAIR = re.compile(r"-?\d+,(\d{1,2}|\d{4,})")


class AnswerUse(Enum):
    NONE = auto()  # the reward never sees the answer column
    POSSIBLE = auto()  # it gets the column if the file has one
    NEEDED = auto()


def lookup(row: Any, path: str) -> Any:
    """By column name or dotted path, in any letter case. Gives MISSING when there is none."""
    row = structured(row)  # a CSV file holds nested values as text
    if isinstance(row, list) and path.isdecimal() and int(path) < len(row):
        return row[int(path)]
    if isinstance(row, dict):
        if path in row:
            return row[path]
        for name, value in row.items():
            if str(name).strip().lower() == path.lower():
                return value
    head, dot, rest = path.partition(".")
    return lookup(lookup(row, head), rest) if dot else MISSING


def prompt_column(row: dict[str, Any], data: DataConfig) -> str:
    wanted = [data.prompt_key] if data.prompt_key else PROMPT_KEYS
    found = [key for key in wanted if lookup(row, key) is not MISSING]
    if not found:
        raise InputError(f"found no column {' or '.join(wanted)}; set data.prompt_key to one of {_names(row)}")
    if not data.prompt_key and found[0] == "input" and lookup(row, "instruction") is not MISSING:
        raise InputError("either instruction or input could be the prompt; set data.prompt_key")
    return found[0]


class AnswerSurvey:
    """Sees every row, and then chooses the answer column for the whole file."""

    def __init__(self, data: DataConfig, use: AnswerUse) -> None:
        self.data, self.use = data, use
        self.tiers = ((data.answer_key,),) if data.answer_key else ANSWER_TIERS
        self.present: set[str] = set()
        self.filled: set[str] = set()
        self.first_gap: dict[str, str] = {}  # column -> the first row that has nothing in it
        self.first_clash: dict[tuple[str, ...], str] = {}  # tier -> the first row in which its columns differ
        self.first_pair: dict[str, str] = {}  # column -> the first answer that may have a decimal comma
        self.columns = ""
        self.gap: str | None = None  # says where the chosen column is first empty

    def add(self, where: str, row: dict[str, Any]) -> None:
        self.columns = self.columns or _names(row)
        names = {str(name).strip().lower() for name in row}
        for tier in self.tiers:
            answers = {}
            for key in tier:
                may_be_there = key.lower() in names or key.partition(".")[0].lower() in names
                value = lookup(row, key) if may_be_there else MISSING
                if value is not MISSING:
                    self.present.add(key)
                if is_filled(value):
                    answers[key] = as_answer(value)
                else:
                    self.first_gap.setdefault(key, where)
            self.filled.update(answers)
            for key in (key for key, answer in answers.items() if _PAIR.fullmatch(str(answer))):
                self.first_pair.setdefault(key, f"{where}: {answers[key]}")
            if len(answers) > 1 and len(set(map(repr, answers.values()))) > 1:
                self.first_clash.setdefault(tier, f"{where}: {' and '.join(answers)}")

    def choose(self, file: str) -> list[str]:
        """The answer column. If some rows lack it, the others that hold answers follow it."""
        keys = [key for tier in self.tiers for key in tier]
        filled = [key for key in keys if key in self.filled]
        if not filled and (self.use is AnswerUse.NEEDED or (self.data.answer_key and not self.present)):
            raise InputError(
                f"{file}: no row has a value in {', '.join(keys)}; set data.answer_key to one of {self.columns}"
            )
        if not filled:
            return [key for key in keys if key in self.present][:1]
        tier = next(tier for tier in self.tiers if filled[0] in tier)
        if self.use is not AnswerUse.NONE and tier in self.first_clash:
            raise InputError(f"{self.first_clash[tier]} differ, and either could be the answer; set data.answer_key")
        chosen = next((key for key in tier if key not in self.first_gap), filled[0])
        if self.use is AnswerUse.NONE or chosen not in self.first_gap:
            return [chosen]
        self.gap = f"{self.first_gap[chosen]}: {chosen} must be filled, as it is in other rows"
        if self.data.missing_answers in ("error", None):
            raise InputError(
                f"{self.gap}. Fill it in, name another column in data.answer_key, "
                "or set data.missing_answers to skip or allow"
            )
        return filled


def is_filled(value: Any) -> bool:
    return value is not MISSING and as_answer(value) not in (None, "", [], *SPREADSHEET_ERRORS)


def as_answer(value: Any) -> Any:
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
        return str(value)
    if not math.isfinite(value):
        return None
    text = format(Decimal(str(value)), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def _names(row: dict[str, Any]) -> str:
    return excerpt(list(row), 200)
