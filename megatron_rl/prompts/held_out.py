"""The problems of `data.eval`. Rows that repeat one, as in DAPO's AIME file, are its copies."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from megatron_rl.data.cells import structured
from megatron_rl.prompts.answers import is_answer
from megatron_rl.prompts.mixture import Mixture, Part, Pick

_ROW_NUMBER = re.compile(
    r"((row|sample|repeat|copy|rollout|trial)_?)?(index|idx|id)|uu?id|repeat|copy|__index_level_\d+__|unnamed: \d+",
    re.IGNORECASE,
)
_NESTED_COLUMNS = ("extra_info", "metadata")


class RowUse(Enum):
    """What the code that plays and scores a row can do with its other columns."""

    NONE = auto()
    GRADES = auto()
    SETS_THE_TASK = auto()  # an environment or an agent, which may even find its task by the row's number


@dataclass
class HeldOutProblem:
    index: int  # of its first row, among all rows
    source: str
    copies: list[Pick]
    in_repeated_source: bool = False  # most rows of its source are repeats, so the file asks for several samples


def held_out_problems(mixture: Mixture, most: int | None, row_use: Callable[[Part], RowUse]) -> list[HeldOutProblem]:
    """Up to `most` of each file, or of each set of shards."""
    problems = _all_problems(mixture, row_use)
    balance: Counter[str] = Counter()  # rows that have a copy, less those that have none
    for problem in problems:
        balance[problem.source] += len(problem.copies) if len(problem.copies) > 1 else -1
    chosen = []
    taken: Counter[tuple[int, str]] = Counter()
    for problem in problems:
        problem.in_repeated_source = balance[problem.source] > 0
        part = problem.copies[0].part
        file = (id(part.source), part.name)
        taken[file] += 1
        if most is None or taken[file] <= most:
            chosen.append(problem)
    return chosen


def _all_problems(mixture: Mixture, row_use: Callable[[Part], RowUse]) -> list[HeldOutProblem]:
    problems: dict[tuple[str, str, bytes], HeldOutProblem] = {}
    index = 0
    for part in mixture.parts:
        use = row_use(part)
        reward = repr(part.reward)
        rows = range(len(part.prompts))
        has_one_prompt = all(part.prompts[row].prompt == part.prompts[0].prompt for row in rows)
        for row in rows:
            pick = Pick(part, row)
            problem = pick.problem
            # Where neither the prompt nor an answer says which task a row is, its number may.
            number_matters = use is RowUse.SETS_THE_TASK and (has_one_prompt or not is_answer(problem.answer))
            columns = {}
            if use is not RowUse.NONE:
                columns = problem.row if number_matters else _unnumbered(problem.row)
            content = [problem.prompt, problem.answer, part.prompts.tools(problem.row), columns]
            digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).digest()
            source = part.source_of(problem.row)
            problems.setdefault((source, reward, digest), HeldOutProblem(index, source, [])).copies.append(pick)
            index += 1
    return list(problems.values())


def _unnumbered(row: dict[str, Any]) -> dict[str, Any]:
    columns = {name: value for name, value in row.items() if not _ROW_NUMBER.fullmatch(str(name))}
    for name in _NESTED_COLUMNS:
        nested = structured(columns.get(name))
        if isinstance(nested, dict):
            columns[name] = _unnumbered(nested)
    return columns
