"""Writes small programming tasks with their tests, in MBPP's columns."""

import json
import random
from pathlib import Path
from typing import Any

NUMBERS = [0, 3, 8, 21, 100]
LISTS = [[4, 9, 1, 7, 30, 2, 11, 5, 6, 3], [12, 0, 25, 8, 8, 1, 9, 14, 2, 40]]
TEXTS = ["elephantine", "Hello, wide world"]
KINDS: list[tuple[str, str, list[Any]]] = [  # what is asked, the expression that does it, and arguments to test it on
    ("returns x plus {n}", "x + {n}", NUMBERS),
    ("returns x minus {n}", "x - {n}", NUMBERS),
    ("returns x times {n}", "x * {n}", NUMBERS),
    ("returns the remainder of x divided by {n}", "x % {n}", NUMBERS),
    ("returns whether x is greater than {n}", "x > {n}", list(range(11))),
    ("returns the larger of x and {n}", "max(x, {n})", NUMBERS),
    ("returns the first {n} items of the list x", "x[:{n}]", LISTS),
    ("returns the sum of the list x, plus {n}", "sum(x) + {n}", LISTS),
    ("returns the string x repeated {n} times", "x * {n}", TEXTS),
    ("returns the last {n} characters of the string x", "x[-{n}:]", TEXTS),
]
NAMES = ["f", "solve", "compute"]


def row(wish: str, expression: str, arguments: list[Any], name: str, n: int) -> dict[str, Any]:
    body = expression.format(n=n)
    return {
        "prompt": f"Write a Python function {name}(x) that {wish.format(n=n)}.",
        "test_list": [f"assert {name}({x!r}) == {eval(body, {'x': x})!r}" for x in arguments],
        "code": f"def {name}(x):\n    return {body}",
    }


def main() -> None:
    chance = random.Random(0)
    rows = [row(*kind, chance.choice(NAMES), n) for kind in KINDS for n in range(2, 10)]
    chance.shuffle(rows)
    for name, part in {"eval": rows[:24], "train": rows[24:]}.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in part))


if __name__ == "__main__":
    main()
