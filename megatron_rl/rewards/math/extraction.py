"""Finds the answer that a text ends on. Drafts, headings and reasoning before it do not count."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from megatron_rl.chat.reasoning import Reasoning

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?P<bare>[^\s${][^$\n]*))")  # "\boxed{", or "\boxed 5" without braces
_TAG = re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE)
_HASHES = re.compile(
    r"""
    (?<!\#) \#\#\#\# [ \t]*     # as GSM8K ends a solution
    (?! \d+[.):]\s+\S )         # but not a numbered Markdown heading, such as "2. Add the spares"
    ( [-$\\(]*\.?\d.*           # a number
    | \\.*                      # LaTeX
    | \S+[ \t]*\Z )             # or one word that ends the text
    """,
    re.VERBOSE,
)
_PHRASE = re.compile(
    r"""
    (?: \banswers?\b [*_ ]* (?: : | = | \b(?:is|are)\b [*_ ]* :? )  # "Answer:", "**answer** is"
    | 答案[是为:：]+ )
    [*_]* \s*
    (?=(.*))                    # the rest of the line, in which a later phrase can still match
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CHECKING = re.compile(r"\b(?:check|verify|confirm)(?:ing)? (?:our|the|this|my) \Z", re.IGNORECASE)  # "answer: 17 * 44"
_DISPLAY = re.compile(r"\\\[(.*?)\\\]|\$\$(.*?)\$\$", re.DOTALL)  # \[...\] or $$...$$
_INLINE = re.compile(
    r"""
    \\\( (.+?) \\\)                             # \(...\)
    | (?<!\\)\$ ((?:\\.|[^$\\])+) \$ (?!\d)     # $...$, though "$5 and $10" is money
    """,
    re.VERBOSE,
)
_JOINER = re.compile(  # what may stand between two boxes of one answer
    r"""
    (?: [\s$,] | \\[()\[\], ] | \\q?quad                    # spaces, commas and delimiters
    | \\text\s*\{\s*(?:and|or)\s*\} | \band\b | \bor\b
    | \b\w(?:_\w)?\s*= )*                                   # a name, as in "x_2 ="
    """,
    re.VERBOSE,
)
_SHORT_WORDS = "am|an|as|at|be|by|do|he|if|in|is|it|me|my|no|of|oh|ok|on|or|so|to|up|us|we"
_FUNCTIONS = "a?(?:rc)?(?:sin|cos|tan|cot|sec|csc)h?|log|exp|sqrt|inf"
_WORD = re.compile(  # a word of prose
    rf"""
    (?<![\\\w^'])                       # not a command, nor the end of a product such as 2xyz
    (?! (?:{_FUNCTIONS})\b )
    (?: [a-z]{{3,}} | {_SHORT_WORDS}
    | i(?=') | [ai](?=\ [a-z]{{2}}) )   # "I'm", "a number"
    (?:'[a-z]+)? \b
    (?!\^)                              # not a product such as abc^2
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PROSE = re.compile(
    rf"""
    {_WORD.pattern}
    | [\u0400-\u1fff\u3000-\ud7ff，：]+     # Cyrillic, Chinese and other scripts
    | [.!?;](?=\s|$)                        # the end of a sentence
    | :(?=\ )(?<!\d:)                       # a colon, but not that of a ratio
    | \n
    """,
    re.VERBOSE | re.IGNORECASE,
)
_BRACES = re.compile(r"\{[^{}]*\}")
_DECORATION = " \t*`\"'“”:,="


class Final(NamedTuple):
    statement: str  # the words that give the answer
    value: str | None  # the mathematics in them


def final_answer(response: str) -> Final | None:
    """The last answer that is marked as one, or else the last mathematics outside the reasoning."""
    # A sampled response has already lost its model's own reasoning. Any text may have the usual marks, as solutions do.
    text = Reasoning().conclusion(response).strip()
    text = _DISPLAY.sub(lambda match: f"${' '.join((match[1] or match[2] or '').split())}$", text)
    text = re.sub(r"\bnegative (?=\d)", "-", text)
    if marked := marked_answer(text):
        return marked
    lines = [line for line in text.splitlines() if line.strip()]
    values = next(filter(None, map(math_in, reversed(lines))), None)
    return Final(lines[-1], values[-1].text if values else None) if lines else None


def marked_answer(text: str) -> Final | None:
    """In a box, in answer tags, after ####, or after words such as "Answer:" and "the answer is"."""
    marks = dict(_boxes(text))  # by where each starts
    marks |= {match.start(): final_answer(match[1]) or Final("", None) for match in _TAG.finditer(text)}
    in_passing = {}
    for match in (*_HASHES.finditer(text), *_PHRASE.finditer(text)):
        statement = match[1]
        values = math_in(statement)
        final = Final(statement, values[0].text if values else None)
        # "The answer is about 1.4" and "the answer is correct" only comment on an earlier mark.
        if values:
            direct = not re.search(r"\w", statement[: values[0].start])
        else:
            direct = len(statement.split()) == 1 and not re.search(r"\b(is|are)\b", match[0])
        is_a_check = _CHECKING.search(text, max(match.start() - 40, 0), match.start())
        if direct and not is_a_check:
            marks[match.start()] = final
        elif values or len(statement.split()) <= 3:
            in_passing[match.start()] = final
    marks = marks or in_passing
    return marks[max(marks)] if marks else None


class Stretch(NamedTuple):
    start: int
    end: int
    text: str


def math_in(line: str) -> list[Stretch]:
    """Each stretch of mathematics. Those that only "and", "or" or a comma separate are one list."""
    spans: list[Stretch] = []
    for span in _stretches(line):
        if spans and re.fullmatch(r"[\s*]*(,|,?\s*(and|or))[\s*]*", line[spans[-1].end : span.start]):
            span = Stretch(spans[-1].start, span.end, f"{spans.pop().text}, {span.text}")
        spans.append(span)
    return spans


def has_prose(text: str) -> bool:
    return bool(_WORD.search(_outside_braces(text)))


def _stretches(line: str) -> Iterator[Stretch]:
    position = 0
    for match in _INLINE.finditer(line):
        inner = match[1] or match[2]
        if not has_prose(inner):
            yield from _bare_stretches(line, position, match.start())
            position = match.end()
            yield Stretch(match.start(), position, inner.strip())
    yield from _bare_stretches(line, position, len(line))


def _bare_stretches(line: str, start: int, end: int) -> Iterator[Stretch]:
    """What lies between the words, wherever that has a digit or a command in it."""
    words = [match.span() for match in _PROSE.finditer(_outside_braces(line), start, end)]
    for (_, low), (high, _) in zip([(0, start), *words], [*words, (end, 0)]):
        text = line[low:high].strip(_DECORATION).removeprefix("- ").rstrip("([-/ ").lstrip(")] ,")
        if text.endswith(")") and not re.search(r"[(\[]", text):
            text = text.rstrip(") ")
        if re.search(r"\d|\\[a-z]|[π∞]|\w\s*[-+^]\s*\w", text):
            offset = line.index(text, low)
            yield Stretch(offset, offset + len(text), text)


def _outside_braces(text: str) -> str:
    """Blanks what braces enclose, such as the words in \\text{}, and keeps every position."""
    for _ in range(20):
        text, found = _BRACES.subn(lambda match: "#" * len(match[0]), text)
        if not found:
            break
    return text


def _boxes(text: str) -> Iterator[tuple[int, Final]]:
    """Boxes that stand side by side, as in "\\boxed{2} and \\boxed{3}", are one answer."""
    contents: list[str] = []
    end = 0
    while match := _BOX.search(text, end):
        close = match.end() if match["bare"] else _closing_brace(text, match.end())
        if close is None:  # cut off
            yield match.start(), Final("", None)
            return
        content = (match["bare"] or text[match.end() : close]).strip()
        if "\\boxed" in content:
            end = match.end()
            continue
        if not _JOINER.fullmatch(text, end, match.start()) or "\n" in text[end : match.start()]:
            contents = []
        if content:  # an empty one only repeats the instruction
            contents = list(dict.fromkeys([*contents, content]))
            yield match.start(), Final(", ".join(contents), ", ".join(contents))
        end = close + 1


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for match in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None
