"""A reward with parts: the response must state its answer in a given phrase."""

import re


def stated(response: str, answer: str, phrase: str = "The answer is") -> dict[str, float | str]:
    found = re.findall(rf"{re.escape(phrase)} (-?\d+)", response)
    given = found[-1] if found else ""
    return {"score": float(given == answer), "format": float(bool(found)), "pred": given}
