"""Answers in a form in which equal ones mostly have equal text. It serves votes and diagnoses, and never grades."""

import re
from fractions import Fraction

from megatron_rl.chat.reasoning import Reasoning
from megatron_rl.rewards.math.extraction import final_answer, marked_answer

ENDING_CHARACTERS = 2000  # of a response, which bounds the time that reading it can take
_TEXT = re.compile(r"\\(?:text\w*|mathrm)\{([^{}]*)\}")
_MARKUP = re.compile(r"\\(?:left|right|[()\[\] ,;!])|[\s$`~]")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_LATEX_FRACTION = re.compile(r"^(-?)\\t?frac\{(-?\d+)\}\{(\d+)\}$")
_RATIONAL = re.compile(r"-?(\d*\.\d+|\d+/[1-9]\d*)")  # so that 0.5 and 1/2 do not split a vote


def given_answer(response: str, texts: dict[str, str]) -> str:
    """The reward's own `pred`, or else what the response ends on. It is empty if there is none."""
    if "pred" in texts:
        return _plain(texts["pred"])
    final = final_answer(Reasoning().conclusion(response)[-ENDING_CHARACTERS:])
    return _plain(final.value or final.statement) if final else ""


def stored_answer(text: str) -> str:
    """From a bare value, or from a solution that marks its answer."""
    final = marked_answer(text[-ENDING_CHARACTERS:])
    return _plain(final.value or final.statement if final else text[-ENDING_CHARACTERS:])


def _plain(text: str) -> str:
    text = _MARKUP.sub("", _TEXT.sub(r"\1", text)).replace("\\dfrac", "\\frac").strip("*").rstrip(".").casefold()
    text = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    number = _LATEX_FRACTION.sub(r"\1\2/\3", text)
    return str(Fraction(number)) if _RATIONAL.fullmatch(number) else re.sub(r"(?<=\d)\.0+$", "", text)
