"""Reads a mathematical value as people write it, and tells whether two are equal. math-verify does the algebra."""

import dataclasses
import functools
import itertools
import logging
import math
import re
from typing import Any

import math_verify
import sympy

from megatron_rl.rewards.math.extraction import has_prose, math_in

logging.getLogger("math_verify").setLevel(logging.ERROR)
MAX_CHARACTERS = 2000  # of a value that is parsed; longer ones are compared as text
MAX_DIGITS = 20_000  # of a number that is evaluated; larger ones are compared as they are written
ROUNDING = 1e-4  # a decimal must also be this close, relatively, since math-verify compares six places

_NUMBER = r"""
    [-+]? (?: \d[\d,]*\.?\d* | \.\d+ )
    (?: [eE][-+]?\d+ | \s*\\(?:times|cdot)\s*10\^(?:\{[-+]?\d+\}|\d) )?     # 2e5, or 2 \times 10^5
"""
_GROUPED = re.compile(r"-?[1-9]\d{0,2}((,|\s|\\,|,\\!|\{,\})\d{3})+(\.\d+)?")  # 1,234 or 1 234 or 1{,}234
_E_NOTATION = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]\+?(-?\d+)\b")
_POWER = r"(?:\^\{?-?\d\}?|[²³])?"  # of a unit, if it has one
_PLAIN_UNIT = rf"""
    (?! pi\b | [ei]\b )                                 # these are numbers
    (?: [a-zA-Zµ]{{2}} | [mgshLNJKVWAΩ] ) {_POWER}      # km, m^2
    (?: \s*[/·]\s*[a-zA-Z]+ {_POWER} )*                 # /h
"""
_LATEX_UNIT = rf"""
    (?: [\s~/]* (?:\\[,; ]\s*)? (?:\\mu\s*)?
    \\(?:text|mathrm|mbox)\s* \{{ (?!\s*[ei]\s*[}}^])                   # \text{{ cm}}, but not \mathrm{{e}}
    (?: [^{{}}\d] | (?<=\^)(?:\d|\{{-?\d\}}) )* \}} {_POWER}            # in which a digit can only be a power
    (?:\s*\\cdot(?=\s*\\(?:text|mathrm)))? )+
    | \s*\\AA | \s*(?:~|\\[,; ])\s*\\Omega                              # without such a space, Omega is a variable
"""
_WITH_UNIT = re.compile(
    rf"""
    ({_NUMBER}) (?: \s+{_PLAIN_UNIT} | \s*\([a-zA-Z/ ]{{2,}}\) | \s*°[CF]? )    # 5 km/h, 5 (apples), 5 °C
    | (.+?) (?: {_LATEX_UNIT} | \s+(?:[cmk]m|kg|ft){_POWER} )                   # any value, with an unmistakable unit
    """,
    re.VERBOSE,
)
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")  # between digits a space matters: 1 1/2 is not 11/2
_CLOCK = re.compile(r"0?(\d\d?:\d\d) ?(?:([ap])\.?m)?", re.IGNORECASE)  # 4:30 or 04:30 p.m
_BASE = re.compile(r"\d_\{?(\d+)\}?$")  # 101_2
_LETTER = re.compile(r"\\[a-zA-Z]+|([a-zA-Z])")  # a command matches with an empty group
# math-verify's own removal of units would also take the m from 2m.
_EXTRACTION = math_verify.LatexExtractionConfig()
_EXTRACTION = dataclasses.replace(
    _EXTRACTION, normalization_config=dataclasses.replace(_EXTRACTION.normalization_config, units=False)
)
_STYLES = {  # what only changes how a value looks, even one that cannot be parsed
    r"\\[dtc](frac|binom)": r"\\\1",
    r"\\(?:left|right|[bB]igg?[lr]?)\s*(?=[()\[\]]|\\[{}]|\\[lr]angle)": "",
    r"\\(?:displaystyle|q?quad)": " ",
    r"\\langle([^,|]*,[^|]*?)\\rangle": r"(\1)",
    r"±": r"\\pm ",
    r"∓": r"\\mp ",
}
_RESPELLINGS = {  # what math-verify would misread, and how it is written for it
    r"(?<=\d)\.(?=[-+,;)\]}a-zA-Z]|$|\s*(?:[*/^]|[-+] |\\(?:times|cdot|pi|sqrt)))": "",  # 3./2, as Python allows
    r"^(?:\\approx|≈)": "",
    r"\b(?:np|math)\.log\(": "ln(",
    r"\b(?:np|math)\.": "",
    r"\bsqrt\(((?:[^()]|\([^()]*\))*)\)": r"\\sqrt{\1}",
    r"√(\d+)": r"\\sqrt{\1}",
    r"(?<![\\a-zA-Z])((?:arc)?(?:sin|cos|tan)|log|ln|exp|pi)\b": r"\\\1 ",
    r"π": r"\\pi ",
    r"×": r"\\times ",
    r"\\varnothing": r"\\emptyset",
    r"\*\*": "^",
    r"\^(-\d+|\d{2,})": r"^{\1}",
    r"^(-?\d+) (\d+)/(\d+)$": r"\1\\frac{\2}{\3}",
    r"(\\(?:sin|cos|tan|cot|sec|csc))\s*([\d.]+)\s*(?:\^\{?\\circ\}?|°)": r"\1(\2\\pi/180)",
}
_PRIMES = re.compile(r"\^(?:\{(?:\s*\\prime)+\s*\}|\\prime)")
_NAME = re.compile(r"([a-zA-Z]|\\[a-zA-Z]+)(?:_\{?\w+\}?)?\s*=")  # its letter, which x_1 and x_2 share
_TYPOGRAPHIC = str.maketrans("−－０１２３４５６７８９．", "--0123456789.")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
MOST_SIGNS = 3  # of ± in one value that are written out
_TOKEN = re.compile(
    r"""
    (?<![\d.,]) [1-9]\d{0,2} (?:,\d{3})+ (?!,?\d) | ,\\!        # commas between thousands
    | (?P<separator> [,;] | \\text\s*\{\s*(?:and|or)\s*\} | \b(?:and|or)\b )
    | (?P<opens> [(\[{] | \\\{ )
    | (?P<closes> [)\]}] | \\\} )
    | \\.                                                       # such as the space \,
    """,
    re.VERBOSE,
)
_SET = re.compile(r"\\\{((?:(?!\\[{}]).)*)\\\}")
_SIGN = re.compile(r"\\(pm|mp)(?![a-zA-Z])")


def plain(text: str) -> str:
    """Without the markup and punctuation around a value."""
    text = _TEXT_COMMAND.sub(r"\1", text)
    return " ".join(re.sub(r"\\[()\[\] ,;!]|(?<!\\)\$|\*\*|~", " ", text).split()).strip(" .*`\"'")


def same_value(expected: str, given: str) -> bool:
    for pattern, spelling in _STYLES.items():
        expected = re.sub(pattern, spelling, expected)
        given = re.sub(pattern, spelling, given)
    if _compact(expected) == _compact(given):
        return True
    verdict = _compare_lists(expected, given) if max(len(expected), len(given)) <= MAX_CHARACTERS else None
    if verdict is not None:
        return verdict
    is_calculation = "=" in given and not re.search(r"[<>!]=|(,(?!\d{3})|\b(or|and)\b).*=", given)
    if is_calculation and not re.search(r"[=<>]|\\[lg]eq?\b", expected):
        given = given.rpartition("=")[2]
    if (verdict := _compare_notations(expected, given)) is not None:
        return verdict
    expected, given = _with_cases_apart(expected, given)
    return any(_equal(one, other) for one in readings(expected) for other in readings(given))


def rounds_to(value: str, decimal: str) -> bool:
    """Whether `decimal` is an exact value rounded to two places or more, as 0.71 is the root of a half."""
    match = re.fullmatch(r"-?\d*\.(\d{2,})", _without_words(decimal))
    if not match or "." in value or not float(match[0]):
        return False
    exact = [each for each in readings(value) if isinstance(each, sympy.Expr) and not _too_large(each)]
    numbers = [number for each in exact for number in _numbers(each) or ()]
    return any(abs(number - float(match[0])) <= 10 ** -len(match[1]) / 2 for number in numbers)


def _compact(text: str) -> str:
    text = _PRIMES.sub(lambda match: "′" * match[0].count("prime"), plain(text.replace("'", "′")))
    return _IDLE_SPACE.sub("", text)


def _compare_lists(expected: str, given: str) -> bool | None:
    """The verdict, where the values can be compared one by one."""
    ours = _listed_values(expected)
    theirs = _listed_values(given)
    unknowns = {name[1] for name in map(_NAME.match, ours) if name}
    if len(unknowns) > 1 and "=" not in given:  # for x=2, y=3, only the order says which is which
        point = re.fullmatch(r"\((.*)\)", theirs[0]) if len(theirs) == 1 else None
        if point:
            theirs = _listed_values(point[1])
        return len(ours) == len(theirs) and all(map(same_value, ours, theirs))
    has_repeats = len(set(ours)) < len(ours)  # such as a double root
    if min(len(ours), len(theirs)) < 2:
        return False if has_repeats else None
    for value in ours:
        equal = next((other for other in theirs if same_value(value, other)), None)
        if equal is None:
            return False
        theirs.remove(equal)
    return all(not has_repeats and any(same_value(value, other) for value in ours) for other in theirs)


def _compare_notations(expected: str, given: str) -> bool | None:
    """The verdict, where algebra would lose part of the answer."""
    if clock := _CLOCK.fullmatch(plain(expected)):  # and no ratio
        other = _CLOCK.fullmatch(plain(given))
        halves_of_the_day = {match[2].lower() for match in (clock, other) if match and match[2]}
        return bool(other and other[1] == clock[1] and len(halves_of_the_day) < 2)
    bases = [_BASE.search(plain(text)) for text in (expected, given)]
    if bases[0] and bases[1] and bases[0][1] != bases[1][1]:
        return False
    return None


def _with_cases_apart(*texts: str) -> list[str]:
    """math-verify takes M for m. Where both occur, the capital gets a subscript."""
    letters = set(_LETTER.findall(" ".join(texts)))
    if any(map(has_prose, texts)) or any(_E_NOTATION.search(text) or "\\text" in text for text in texts):
        return list(texts)

    def marked(match: re.Match[str]) -> str:
        clashes = match[1] and match[1].isupper() and match[1].lower() in letters
        return f"{{{match[1]}_{{99}}}}" if clashes else match[0]

    return [_LETTER.sub(marked, text) for text in texts]


@functools.lru_cache(maxsize=4096)
def readings(text: str) -> list[Any]:
    """The expressions that the text may mean. 2e-1 is a tenth of 2, or twice Euler's number less 1."""
    if len(text) > MAX_CHARACTERS:
        return []
    text = _without_words(text)
    if re.fullmatch(r"[\d.]+( [\d.]+)+", text):  # math-verify would add these up
        return []
    spellings = dict.fromkeys([_E_NOTATION.sub(r"\1\\times10^{\2}", text)])
    if re.fullmatch(r"\de[-+]\d", text):
        spellings[text.replace("e", " e ")] = None
    # In its other mode, math-verify reads what it cannot parse as any fraction inside it.
    parsed = (
        math_verify.parse(f"\\boxed{{{spelling}}}", [_EXTRACTION], extraction_mode="first_match", parsing_timeout=None)
        for spelling in spellings
    )
    return [value for values in parsed for value in values if not isinstance(value, str)]


def _without_words(text: str) -> str:
    text = re.sub(r"\\[()\[\]]|\\?\$|[€£¥]|^\*\*|\*\*$", "", text.strip()).translate(_TYPOGRAPHIC).strip().rstrip(".")
    if whole := _TEXT_COMMAND.fullmatch(text):
        text = whole[1].strip()
    if with_unit := _WITH_UNIT.fullmatch(text):
        text = with_unit[1] or with_unit[2]
    elif has_prose(text) and math_in(text):
        text = ", ".join(span.text for span in math_in(text))
    for pattern, spelling in _RESPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    text = re.sub(r"(\d*\.(\d*))\\overline\{(\d+)\}", _repeating_decimal, text)
    return re.sub(r"[^-\d.]", "", text) if _GROUPED.fullmatch(text) else text


def _repeating_decimal(match: re.Match[str]) -> str:
    start = sympy.Rational(f"0{match[1]}0")
    places = len(match[2])
    period = match[3]
    return sympy.latex(start + sympy.Rational(int(period), 10**places * (10 ** len(period) - 1)))


def _equal(expected: Any, given: Any) -> bool:
    if _too_large(expected) or _too_large(given):
        return expected == given
    ours = _numbers(expected)
    theirs = _numbers(given)
    if ours and theirs and len(ours) == len(theirs):
        worst = max(abs(one - other) / (max(abs(one), abs(other)) or 1) for one, other in zip(ours, theirs))
        rounded = expected.has(sympy.Float) or given.has(sympy.Float)
        if worst > (ROUNDING if rounded else 1e-25):
            return False
        if rounded and worst < 1e-14 and expected.is_number and given.is_number:
            return True
    return math_verify.verify(expected, given, allow_set_relation_comp=True, timeout_seconds=None)


def _numbers(value: Any) -> list[Any] | None:
    """The value of a real number, or in rising order those of a tuple, set or interval of them."""
    if not isinstance(value, sympy.Basic) or value.has(sympy.UnevaluatedExpr):  # as a percentage has
        return None
    parts = value.args if isinstance(value, sympy.Tuple | sympy.FiniteSet) else [value]
    parts = value.args[:2] if isinstance(value, sympy.Interval) else parts
    numbers = [part.evalf(40, chop=False) if part.is_number else None for part in parts]
    return sorted(numbers) if all(isinstance(number, sympy.Float) and number._prec > 40 for number in numbers) else None


def _too_large(value: Any) -> bool:
    """Innermost first, so that every part that is evaluated here is known to be small."""
    if not isinstance(value, sympy.Basic):
        return False
    for part in sympy.postorder_traversal(value):
        if isinstance(part, sympy.Pow) and part.exp.is_number:
            base = abs(part.base.evalf()) if part.base.is_number else sympy.Integer(10**10)  # expanding costs more
            digits = abs(part.exp.evalf()) * abs(sympy.log(base).evalf()) / math.log(10)
        elif isinstance(part, sympy.factorial | sympy.gamma | sympy.exp) and part.is_number:
            digits = 4 * abs(part.args[0].evalf())
        else:
            continue
        if digits.is_comparable and digits.is_finite and digits > MAX_DIGITS:
            return True
    return False


def _listed_values(text: str) -> list[str]:
    """`0, \\pm 2` gives three. math-verify reads only some lists, and loses their names and repeats."""
    text = text.strip(" $.")
    if whole := _SET.fullmatch(text):
        text = whole[1]
    items = []
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += bool(token["opens"]) - bool(token["closes"])
        if token["separator"] and not depth:
            items.append(text[start : token.start()])
            start = token.end()
    items = [item.strip(" $") for item in [*items, text[start:]]]
    return [value for item in items if item for value in _with_each_sign(item)]


def _with_each_sign(value: str) -> list[str]:
    signs = _SIGN.findall(value)
    if len(signs) > MOST_SIGNS:
        return [value]
    choices = [("+", "-") if sign == "pm" else ("-", "+") for sign in signs]
    # Only ∓ ties the signs to each other: (±1, ±2) is four points.
    combinations = zip(*choices) if "mp" in signs else itertools.product(*choices)
    between = _SIGN.split(value)[::2]
    return ["".join(text + sign for text, sign in zip(between, [*chosen, ""])) for chosen in combinations]
