"""The built-in `math` reward: 1 when the response's final answer equals the row's, else 0."""

import functools
import logging
import re
from typing import Any

import math_verify

logging.getLogger("math_verify").setLevel(logging.ERROR)
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}([,\s]\d{3})+(\.\d+)?")


def math_reward(response: str, answer: str) -> float:
    # math-verify's own timeouts would turn a hang into a silent 0; the worker's timeout reports it.
    expected = _parse_answer(answer)
    if not expected:
        raise ValueError(f"math-verify cannot read the row's answer {answer!r}")
    marked = re.findall(r"(?<!#)####[ \t]*(.+)", response) if "\\boxed" not in response else []
    given = _parse(marked[-1]) if marked and re.match(r"[-$\\]*\.?\d", marked[-1]) else _parse(response)
    return float(math_verify.verify(expected, given, timeout_seconds=None))


@functools.lru_cache(maxsize=4096)
def _parse_answer(answer: str) -> list[Any]:
    """A bare value, a GSM8K solution with its number after ####, or a solution that ends in a box."""
    if "\\boxed" in answer:
        return _parse(answer)
    value = answer.rpartition("####")[2].strip()
    if _GROUPED_NUMBER.fullmatch(value):
        value = re.sub(r"[,\s]", "", value)
    if re.fullmatch(r"-?\d+,\d+", value):  # a pair, or a spreadsheet's decimal comma
        return _parse(f"${value}$") + _parse(value.replace(",", "."))
    return _parse(value if value.count("$") > 1 else f"${value}$") or _parse(value)


def _parse(text: str) -> list[Any]:
    return math_verify.parse(text, parsing_timeout=None)
